import pytest

from unmask.harness.config.components import DefenseConfig
from unmask.harness.config.overrides import load_run_config
from unmask.harness.experiments.table1_jobs import Role, RowSpec, list_jobs


def list_row_jobs(name, config):
    defense = DefenseConfig.from_name(name)
    return list_jobs(RowSpec(defense, defense.get_default_dataset(config.scale), defense.paper), config, [])


def get_settings(job):
    return dict(override.split("=") for override in job.overrides)


@pytest.fixture(scope="module")
def published_config():
    return load_run_config(["experiment=table1", "table1.size=published", "table1.auto=true"])


def test_published_size_has_minimum_image_count_in_every_untargeted_run(published_config):
    minimum_counts = {"cifar10": 1000, "mnist": 100, "nips17": 50}
    for name in published_config.table1.rows:
        jobs = list_row_jobs(name, published_config)
        assert {Role.AUTHORS, Role.NONADAPTIVE, Role.PAPER, Role.AUTO} <= {job.role for job in jobs}
        dataset = DefenseConfig.from_name(name).get_default_dataset("quick")
        for settings in map(get_settings, jobs):
            minimum_count = 100 if "defense.passes" in settings else minimum_counts[dataset]
            assert "targeted" in settings or int(settings["n"]) >= minimum_count


def test_list_jobs_repeats_our_attack_under_conditions_of_authors(published_config):
    jobs = {job.role: load_run_config(job.overrides) for job in list_row_jobs("sap", published_config)}
    for role, epsilon, passes in [
        (Role.PAPER, 8, 1),
        (Role.AUTHORS, 4, 100),
        (Role.MATCHED, 4, 100),
        (Role.SECOND, 8, 100),
    ]:
        assert (255 * jobs[role].threat.epsilon, jobs[role].defenses[0].settings["passes"]) == (
            epsilon,
            passes,
        )


def test_list_jobs_scales_second_radius_and_keeps_image_count_of_user():
    jobs = {
        job.role: get_settings(job)
        for job in list_row_jobs("crop", load_run_config(["experiment=table1", "n=30"]))
    }
    for role in (Role.SECOND, Role.SECOND_TARGETED):
        assert float(jobs[role]["epsilon"]) == pytest.approx(0.029 * 224 * 3**0.5, abs=1e-4)
    assert not any("n" in settings for settings in jobs.values())

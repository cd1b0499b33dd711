import dataclasses
import math

import pytest

from unmask import Threat
from unmask.core.errors import ConfigError
from unmask.harness.config.overrides import expand_sweep, load_run_config


def load_config(command):
    (overrides,) = expand_sweep(command.split(), is_sweep=False)
    return load_run_config(overrides)


def compute_rms_epsilon(side):
    return round(0.005 * math.sqrt(side * side * 3), 4)


@pytest.mark.parametrize(
    ("command", "dataset", "model", "threat", "default_n"),
    [
        ("", "cifar10", "compact", Threat("linf", "8/255"), 500),
        ("defense=cascade", "cifar10", "compact", Threat("linf", "4/255"), 500),
        ("defense=cascade dataset=mnist", "mnist", "compact", Threat("linf", 0.3), 500),
        ("defense=cascade norm=2", "cifar10", "compact", Threat("l2", 0.5), 500),
        ("defense=defense_gan", "mnist", "compact", Threat("l2", 4), 20),
        ("defense=jpeg", "nips17", "resnet18", Threat("l2", compute_rms_epsilon(224)), 8),
        ("defense=jpeg dataset.size=64", "nips17", "resnet18", Threat("l2", compute_rms_epsilon(64)), 8),
        ("defense=jpeg model.size=96", "nips17", "resnet18", Threat("l2", compute_rms_epsilon(96)), 8),
        ("defense=jpeg scale=full", "imagenet", "inception_v3", Threat("l2", compute_rms_epsilon(299)), 1000),
        ("dataset=mnist epsilon=0 targeted=true", "mnist", "compact", Threat("linf", 0, targeted=True), 500),
    ],
)
def test_run_config_resolves_defaults(command, dataset, model, threat, default_n):
    config = load_config(command)
    assert (config.dataset.name, config.model.name) == (dataset, model)
    assert config.threat == threat
    assert config.default_n == default_n


def test_run_config_is_frozen():
    config = load_config("")
    for instance, field_name in ((config, "seed"), (config.train, "steps"), (config.attack, "settings")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(instance, field_name, 1)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("model=keras model.path=mine.keras", True),
        ("model=keras model.path=mine.py:build", False),
        ("defense.then=[{name:custom,path:'mine.py:purify'}]", False),
        ("defense=custom defense.path=mine.py:purify reuse=true", True),
    ],
)
def test_run_config_disables_reuse_for_user_code(command, expected):
    assert load_config(command).reuse is expected


@pytest.mark.parametrize(
    "command",
    [
        "defense.then=[sap,{name:jpeg,quality:50}]",
        "attack.steps=3 attack.stop_early=false quantize=true batch_size=7 backend=jax",
    ],
)
def test_format_overrides_round_trips(command):
    assert load_config(f"attack=pgd {command}").format_overrides() == command


def test_format_overrides_omits_defaults_and_download_sources():
    assert load_config("attack=pgd attack.steps=100 dataset.url=mirror n=3 seed=1").format_overrides() == ""


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("defense=spa", "sap"),
        ("scale=ful", "full"),
        ("epsilom=0.1", "epsilon"),
        ("attack=pgd attack.step=3", "attack.steps"),
        ("attack.steps=3", "attack=apgd or"),
        ("attack=pgd attack.steps=many", "integer"),
        ("attack=pgd attack.step_size=-1", "a number from 1e-06"),
        ("attack._target_=os.system", "Unknown setting"),
        ("defense.then=[{name:jpeg,_target_:os.system}]", "Unknown setting"),
        ("defense.then=[{name:jpeg,then:[sap]}]", "nested chain"),
        ("defense.then=3", "must be a list"),
        ("defense=jpeg dataset.size=1.5", "integer"),
        ("defense=jpeg epsilon=8/255", "norm=linf"),
        ("epsilon=-1", "negative"),
        ("epsilon=abc", "8/255"),
        ("epsilon=1/0", "8/255"),
        ("epsilon=nan", "8/255"),
        ("epsilon=8", "8/255"),
        ("epsilon=${missing}", "missing"),
        ("epsilon=1/255,2/255", "-m"),
        ("epsilon=[", "cannot be parsed"),
        ("norm=l1", "l2"),
        ("n=0", "an integer from 1"),
        ("~n", "key=value"),
        ("seed=x", "seed"),
        ("seed=-1", "from 0 to 4294967295"),
        ("batch_size=0", "from 1"),
        ("train.steps=0", "from 1"),
        ("attack=reparam attack.restarts=0", "attack.restarts=0 must be an integer from 1"),
        ("model=resnet18 model.crop=0", "model.crop=0 must be a number from 0.1 to 1"),
        ("model=torch model.std=[1,0,1]", "model.std=[1,0,1]"),
        ("model=huggingface backend=jax", "Remove the backend"),
        ("attack=null", "none"),
        ("~defense", "deletes a setting"),
        ("hydrate=1", "Unknown setting"),
        ("epsilon=0,03", "epsilon=0.03"),
        ("epsilon=0,5", "epsilon=0.5"),
        ("fail_below=30", "from 0 to 1"),
        ("targeted=2", "true or false"),
        ("targeted=perhaps", "targeted"),
        ("task=audti", "audit"),
        ("task=audit attack=pgd", "attack=auto"),
        ("model=torch backend=jax", "Remove the backend"),
        ("sap", "key=value"),
    ],
)
def test_load_run_config_names_remedy_for_invalid_setting(command, remedy):
    with pytest.raises(ConfigError) as error:
        load_config(command)
    assert remedy in str(error.value)


def test_expand_sweep_returns_cartesian_product():
    jobs = expand_sweep(["seed=range(2)", "out=a,b", "defense.then=[jpeg,sap],[]"], is_sweep=True)
    assert jobs == [
        [f"seed={seed}", "out='a,b'", f"defense.then={chain}"]
        for seed in (0, 1)
        for chain in ("[jpeg,sap]", "[]")
    ]


@pytest.mark.parametrize(
    "override",
    [
        "epsilon=0,03",
        "n=1,000",
        "seed=range(0)",
        "seed=range(0,5,0)",
        "seed=range(1000000)",
        "defense=glob(*)",
    ],
)
def test_expand_sweep_rejects_invalid_sweep(override):
    with pytest.raises(ConfigError):
        expand_sweep([override], is_sweep=True)


def test_model_path_keeps_repository_name_and_resolves_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "model=huggingface model.path=owner/name"
    assert load_config(command).model.path == "owner/name"
    (tmp_path / "owner/name").mkdir(parents=True)
    assert load_config(command).model.path == str(tmp_path / "owner/name")
    assert load_config(command).backend == "torch"

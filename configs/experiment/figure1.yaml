# @package _global_
experiment: figure1

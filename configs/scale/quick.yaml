# @package _global_
scale: quick

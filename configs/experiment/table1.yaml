# @package _global_
experiment: table1
table1:
  rows:
    [thermometer, thermometer_adv, lid, bit_depth, jpeg, crop, tv, quilting, sap, randomization,
     pixeldefend, defense_gan, madry, cascade]

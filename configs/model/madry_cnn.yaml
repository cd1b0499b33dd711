name: madry_cnn

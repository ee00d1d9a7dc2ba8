"""3x3 convolutions with as little as a quarter of the multiplications, which OpenVINO lacks on x86."""

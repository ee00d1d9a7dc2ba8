"""3x3 convolutions by Winograd's method, which OpenVINO lacks on x86."""

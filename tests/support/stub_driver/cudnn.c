const char *cudnnGetErrorString(int status) { return "CUDNN_STATUS_NOT_INITIALIZED"; }

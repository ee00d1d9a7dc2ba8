const char *cublasGetStatusString(int status) { return "the library was not initialized"; }

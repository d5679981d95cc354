warmalloc_add_test(log_test THREADED log_test.cc)

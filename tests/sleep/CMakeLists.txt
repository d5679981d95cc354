warmalloc_add_test(sleep_test THREADED sleep_test.cc tag_test.cc)

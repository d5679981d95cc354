warmalloc_add_test(streams_test peers_test.cc streams_test.cc)

warmalloc_add_test(memory_test memory_test.cc)

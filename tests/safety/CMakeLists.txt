warmalloc_add_test(safety_test contested_test.cc driver_failure_test.cc found_faults_test.cc graph_pools_test.cc in_chunk_test.cc
                   living_graphs_test.cc lost_fence_test.cc promises_test.cc refusals_test.cc reported_faults_test.cc
                   shared_gpu_test.cc stream_waits_test.cc)
target_link_libraries(safety_test PRIVATE warmalloc_model)

warmalloc_add_test(threads_test THREADED threads_test.cc)
# A program of its own, because it replaces operator new.
warmalloc_add_test(cache_hit_test cache_hit_test.cc host_heap.cc scaling_test.cc)

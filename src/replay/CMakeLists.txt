target_sources(warmalloc_objects PRIVATE lagging_device.cc metered_device.cc replay.cc replay_device.cc replayer.cc
                                         stream_order.cc)
target_sources(warmalloc_objects PRIVATE reading/line_reader.cc reading/reader.cc reading/steps.cc
                                         reading/table_reader.cc reading/trace_builder.cc)
target_sources(warmalloc_objects PRIVATE pytorch/caching_allocator.cc pytorch/segments.cc)
target_link_libraries(warmalloc_objects PUBLIC absl::flat_hash_set)

target_sources(warmalloc_objects PRIVATE reading/line_reader.cc reading/reader.cc reading/steps.cc
                                         reading/table_reader.cc reading/trace_builder.cc replay.cc replay_device.cc)
target_link_libraries(warmalloc_objects PUBLIC absl::flat_hash_set)

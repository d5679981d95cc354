target_sources(warmalloc_objects PRIVATE allocator.cc arena_set.cc core.cc out_of_memory_message.cc recovery.cc
                                         release.cc report.cc shared_blocks.cc streams.cc)

target_sources(warmalloc_objects PRIVATE pending_blocks.cc streams.cc)

target_sources(warmalloc_objects PRIVATE auto_growth.cc chunk_arena.cc ledger.cc make_policy.cc private_arena.cc
                                         stream_ordered.cc)
add_subdirectory(planned)

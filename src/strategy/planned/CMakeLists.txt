target_sources(warmalloc_objects PRIVATE drafting.cc peers.cc planned.cc planned_arena.cc slots.cc supply.cc track.cc)

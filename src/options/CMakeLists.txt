target_sources(warmalloc_objects PRIVATE flag_names.cc options.cc quota.cc strategy_flags.cc syntax.cc)

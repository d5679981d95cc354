target_sources(warmalloc_objects PRIVATE packer.cc plan_checker.cc)

target_sources(warmalloc_objects PRIVATE allocator.cc arenas.cc core.cc pools.cc reclaimer.cc recovery.cc
                                         report.cc sharing.cc surveying.cc teardown.cc workbench.cc)
target_sources(warmalloc_objects PRIVATE sleep.cc sleep_survey.cc sleep_together.cc sleep_work.cc tags.cc)

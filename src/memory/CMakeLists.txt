target_sources(warmalloc_objects PRIVATE driver.cc memory.cc page_table.cc quota.cc reserve.cc transaction.cc)

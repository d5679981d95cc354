target_sources(warmalloc_objects PRIVATE backup.cc driver.cc memory.cc page_table.cc quota.cc reserve.cc transaction.cc)

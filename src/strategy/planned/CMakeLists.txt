target_sources(warmalloc_objects PRIVATE budget.cc draft.cc page_supply.cc paged_heap.cc plan.cc planned.cc
                                         planned_arena.cc planner.cc)

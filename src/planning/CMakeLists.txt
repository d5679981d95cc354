target_sources(warmalloc_objects PRIVATE budget.cc draft.cc follower.cc plan.cc planner.cc step_finder.cc)

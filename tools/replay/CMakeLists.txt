add_executable(warmalloc-replay arguments.cc json.cc main.cc min_capacity.cc remarks.cc table.cc verdict.cc)
target_link_libraries(warmalloc-replay PRIVATE warmalloc::warmalloc CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(warmalloc-replay PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

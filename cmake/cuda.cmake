# Gives CUDA::cudart, CUDAToolkit_FOUND and CUDAToolkit_VERSION_MAJOR: from the toolkit, or under pip from NVIDIA's wheels.
if(NOT WARMALLOC_WITH_CUDA)
  set(CUDAToolkit_FOUND FALSE) # An enclosing project may have found it.
  return()
endif()

if(NOT SKBUILD)
  find_package(CUDAToolkit 12)
  if(NOT CUDAToolkit_FOUND)
    message(WARNING "There is no CUDA Toolkit 12 or 13, so this warmalloc cannot use a GPU. Set CUDAToolkit_ROOT, or "
                    "WARMALLOC_WITH_CUDA=OFF if the simulated device is all you need.")
  endif()
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
function(ask_python answer)
  execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/find_cuda.py ${ARGN}
                  OUTPUT_VARIABLE output OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${answer} ${output} PARENT_SCOPE)
endfunction()

ask_python(major wanted)
if(major)
  find_package(CUDAToolkit ${major} EXACT QUIET)
else()
  find_package(CUDAToolkit 12 QUIET)
endif()
if(NOT CUDAToolkit_FOUND)
  ask_python(found wheels ${major})
  list(POP_FRONT found CUDAToolkit_VERSION_MAJOR runtime)
  add_library(CUDA::cudart SHARED IMPORTED)
  set_target_properties(CUDA::cudart PROPERTIES IMPORTED_LOCATION ${runtime} INTERFACE_INCLUDE_DIRECTORIES "${found}")
  set(CUDAToolkit_FOUND TRUE)
endif()
message(STATUS "warmalloc: building for CUDA ${CUDAToolkit_VERSION_MAJOR}")

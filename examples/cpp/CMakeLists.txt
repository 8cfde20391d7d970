# A project of its own, which uses an installed brickwork:
#   cmake -S examples/cpp -B build/examples -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build build/examples && ctest --test-dir build/examples
cmake_minimum_required(VERSION 3.25)
project(brickwork_examples LANGUAGES CXX)

find_package(brickwork 0.1 REQUIRED OPTIONAL_COMPONENTS cuda)
enable_testing()

foreach(example matmul attention)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE brickwork::brickwork)

  add_test(NAME ${example}_cpu COMMAND ${example} cpu)
  if(brickwork_cuda_FOUND)
    add_test(NAME ${example}_cuda COMMAND ${example} cuda)
    set_tests_properties(${example}_cuda PROPERTIES SKIP_RETURN_CODE 77)
  endif()
endforeach()

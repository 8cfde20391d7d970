# Makes find_package(GTest) succeed: with an installed copy, or else with a release that it downloads.

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926
    SYSTEM OVERRIDE_FIND_PACKAGE)
endif()

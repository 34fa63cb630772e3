add_executable(checked checked.cpp)
target_link_libraries(checked PRIVATE PkgConfig::MPI)
# The obsolete C++ bindings would need a library of their own.
target_compile_definitions(checked PRIVATE OMPI_SKIP_MPICXX)

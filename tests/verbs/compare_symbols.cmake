# Checks that the library OURS can stand in both for THEIRS, the system's, and for that of rdma-core
# 65; and that it exports nothing else that could displace a symbol of the program it is preloaded
# into.
cmake_minimum_required(VERSION 3.22)

set(wrappers __asan_default_options __tsan_default_suppressions fdatasync fsync msync
             _Exit __assert_fail _exit abort execl execle execlp execv execve execveat execvp execvpe
             fexecve
             aligned_alloc free_aligned_sized malloc_usable_size memalign posix_memalign
             pvalloc valloc
             brk free malloc_trim realloc reallocarray sbrk
             close close_range closefrom daemon __assert_perror_fail dlclose madvise
             mlockall mmap mmap64 mprotect mremap munmap pkey_mprotect shmat shmdt syscall
             __sysv_signal pthread_sigmask sigaction signal sigprocmask
             open open64 openat openat64 __open_2 __open64_2 __openat_2 __openat64_2 fopen fopen64
             access eaccess euidaccess faccessat getxattr lgetxattr listxattr llistxattr
             stat stat64 lstat lstat64 fstat fstat64 fstatat fstatat64 statx
             __xstat __xstat64 __lxstat __lxstat64 __fxstat __fxstat64 __fxstatat __fxstatat64
             readlink readlinkat __readlink_chk __readlinkat_chk
             realpath __realpath_chk canonicalize_file_name chdir getcwd
             opendir fdopendir readdir readdir64 rewinddir closedir scandir scandir64
             glob@@GLIBC_2.27 glob64@@GLIBC_2.27)

function(exported library out)
  # The linker may leave a local symbol in the dynamic table, where the loader passes it over.
  execute_process(COMMAND ${NM} --dynamic --defined-only --extern-only --with-symbol-versions
                          ${library}
                  OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[^\n]+" lines "${text}")
  # Absolute symbols only name the version nodes.
  list(FILTER lines EXCLUDE REGEX " A ")
  list(TRANSFORM lines REPLACE "^.* " "")
  if(NOT lines MATCHES "@@")
    message(FATAL_ERROR "${library} has no versioned symbols")
  endif()
  set(${out} ${lines} PARENT_SCOPE)
endfunction()

exported(${OURS} ours)
exported(${THEIRS} theirs)
cmake_path(GET OURS FILENAME name)
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/../stacks/${name}-v65.txt newer REGEX "^[^#]")
list(APPEND theirs ${newer})
# A private symbol is in many nodes of ours, and none of them is its default.
list(TRANSFORM theirs REPLACE "@@IBVERBS_PRIVATE" "@IBVERBS_PRIVATE")

set(missing ${theirs})
list(REMOVE_ITEM missing ${ours})
if(missing)
  message(SEND_ERROR "not exported: ${missing}")
endif()

set(extra ${ours})
list(FILTER extra EXCLUDE REGEX "@(IBVERBS_PRIVATE_[0-9]+|HOSTVERBS_PRIVATE)$|^__odr_asan")
list(REMOVE_ITEM extra ${theirs} ${wrappers})
if(extra)
  message(SEND_ERROR "exported without need: ${extra}")
endif()

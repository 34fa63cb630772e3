# Spin searches every state of the lock-free protocols. No C++ runs, so a sanitizer adds nothing.
if(HOSTVERBS_SANITIZE)
  return()
endif()

# model_test(MODEL VARIANT holds|fails [-DNAME[=VALUE]]...) adds model.MODEL.VARIANT.
function(model_test model variant expected)
  add_test(NAME model.${model}.${variant}
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${expected}
                   ${CMAKE_CURRENT_SOURCE_DIR}/${model}.pml ${ARGN})
  set_tests_properties(model.${model}.${variant} PROPERTIES
    LABELS model TIMEOUT 300 ENVIRONMENT CC=${CMAKE_C_COMPILER})
endfunction()

# All at once would have too many states.
model_test(completion_ring death holds)
model_test(completion_ring own_push holds -DCQES_0=1 -DCQES_1=3 -DPUSHES=1 -DKILLS=0)
# The smallest ring whose lazy limit is set below the limit.
model_test(completion_ring lazy_limit holds -DSIZE=4 -DCQES_0=1 -DCQES_1=4 -DKILLS=0)
model_test(receive_list death holds)
model_test(revocation two_threads holds)
model_test(revocation one_thread holds -DFIRST=4 -DSECOND=0)

# Without a safeguard, each model must find the fault.
model_test(completion_ring needs_voids fails -DREUSE_PARKED_SLOTS)
model_test(receive_list needs_tickets fails -DTAKE_WITHOUT_TICKET)
model_test(revocation needs_hazard_first fails -DCHECK_BEFORE_SHOWING)
model_test(revocation needs_epochs fails -DKEEP_EPOCH)
model_test(revocation needs_epoch_first fails -DREAD_EPOCH_LATE)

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
model_test(cancellation stop_and_death holds)
set(one_takeover -DTAKEOVERS=1 -DCANCELS=0)
model_test(request_ring stop_and_death holds)
model_test(payloads two_takeovers holds)
model_test(wake_up any holds)
model_test(wake_up solicited holds -DWANTED=SOLICITED)
model_test(wake_up parked holds -DPARKED=1 -DARMS=1)

# Without a safeguard, each model must find the fault.
model_test(completion_ring needs_voids fails -DREUSE_PARKED_SLOTS)
model_test(receive_list needs_tickets fails -DTAKE_WITHOUT_TICKET)
model_test(revocation needs_hazard_first fails -DCHECK_BEFORE_SHOWING)
model_test(revocation needs_epochs fails -DKEEP_EPOCH)
model_test(revocation needs_epoch_first fails -DREAD_EPOCH_LATE)
model_test(cancellation needs_touch_first fails -DCHECK_BEFORE_TOUCH)
model_test(cancellation needs_iovec_first fails -DFILL_AFTER_BEGIN)
model_test(cancellation needs_empty_iovec fails -DKEEP_IOVEC)
model_test(cancellation needs_second_look fails -DLOOK_ONCE)
model_test(cancellation needs_wait_for_direct fails -DCANCEL_DIRECT)
model_test(cancellation needs_iovec_check fails -DTRUST_EFAULT)
model_test(payloads needs_serial fails -DCANCELS=0 -DSAME_SERIAL)
model_test(payloads needs_cas fails -DEND_BY_STORE)
model_test(payloads needs_stop fails ${one_takeover} -DTAKE_FROM_RUNNING)
model_test(payloads needs_restart fails ${one_takeover} -DNO_RESTART)
model_test(payloads needs_unguarded fails ${one_takeover} -DIGNORE_UNGUARDED)
model_test(payloads needs_trim fails ${one_takeover} -DKEEP_CONSUMED)
model_test(payloads needs_wait_before_poll fails ${one_takeover} -DPOLL_DURING_TAKEOVER)
model_test(payloads needs_late_release fails ${one_takeover} -DRELEASE_EARLY)
model_test(request_ring needs_stop fails -DTAKE_FROM_RUNNING)
model_test(request_ring needs_unguarded fails -DIGNORE_UNGUARDED)
model_test(request_ring needs_receipt fails -DIGNORE_RECEIPT)
model_test(request_ring needs_program_counter fails -DIGNORE_PROGRAM_COUNTER)
model_test(request_ring needs_serving_first fails -DREAD_WORD_FIRST)
model_test(request_ring needs_free_slots fails -DREUSE_AT_ONCE)
model_test(request_ring needs_failed fails -DFORGET_FAILURE)
model_test(request_ring needs_served fails -DFORGET_SERVED)
model_test(wake_up needs_cas fails -DFIRE_WITHOUT_CAS)
model_test(wake_up needs_wake_up_when_firing fails -DTRUST_FIRING)
model_test(wake_up needs_wake_up_first fails -DMARK_BEFORE_WAKE_UP)
model_test(wake_up needs_bit_kept fails -DRETURN_CLAIMED_BIT)
model_test(wake_up needs_overdue_bits fails -DAWAIT_BIT_FOR_EVER)
model_test(wake_up needs_second_absorb fails -DABSORB_ONCE)
model_test(wake_up needs_new_arming fails -DKEEP_ARMING -DPARKED=1 -DARMS=1)

# No change of the C++ can fail a model, so the default run has only the short searches.
label_tests(slow [[\.needs_|^model\.(completion_ring|receive_list|request_ring|payloads|wake_up)\.]])
label_tests(slow revocation.two_threads)

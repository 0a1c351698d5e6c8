//! The virtual memory primitives. Each test is written once, and runs on every device.
#![allow(clippy::unwrap_used, clippy::expect_used)]

/// Every test, for one [`rig::Device`].
macro_rules! suite {
    ($device:ty) => {
        suite!($device:
            region::regions_share_a_budget_and_map_all_or_nothing
            region::a_lease_keeps_its_pages_even_past_the_region
            region::bad_sizes_and_ranges_are_errors
            allocator::trim_and_sleep_lower_the_resident_set_while_readers_go_on
            allocator::the_thread_maps_ahead_and_bounds_the_idle_pages
            allocator::the_fullest_page_fills_first_so_that_others_empty
            allocator::blocks_of_any_size_lie_in_one_array
            allocator::a_block_that_is_freed_while_leased_stays_put
            allocator::misuse_is_an_error_that_changes_nothing
            sleep::two_models_take_turns_in_a_budget_that_fits_one
            sleep::idle_pages_give_way_to_whoever_needs_them
            sleep::a_pause_stops_allocation_and_leaves_the_bytes_to_be_saved
            sleep::sleep_waits_for_leases_up_to_its_deadline
            sleep::a_model_wakes_on_all_its_workers_or_on_none
            faults::a_failure_at_any_step_of_allocate_leaks_no_page
            faults::a_failure_at_any_step_of_trim_leaks_no_page
            faults::a_failure_at_any_step_of_sleep_leaks_no_page
            faults::a_wake_unmaps_what_sleep_failed_to
            faults::a_failure_at_any_step_of_wake_leaks_no_page
            faults::a_failure_at_any_step_of_drop_leaks_no_page
            random::random_calls_and_faults_keep_the_books_and_the_bytes
        );
    };
    ($device:ty: $($module:ident::$test:ident)+) => {$(
        #[test]
        fn $test() {
            crate::$module::$test::<$device>();
        }
    )+};
}

mod allocator;
mod cuda;
mod faults;
mod host;
mod random;
mod region;
mod rig;
mod sleep;

//! A failure at every call to the mapper.

use kvrack_backend::Result;
use kvrack_memory::elastic::{Model, wake};

use crate::rig::*;

/// Fails each call that `work` makes in turn: alone, with the next, and with all that follow, which
/// fails the undoing too. Gives how many calls there were.
fn at_every_step<D: Device, T>(
    prepare: impl Fn(&Rig<D>) -> T,
    work: impl Fn(&T) -> Result<()>,
    check: impl Fn(&Rig<D>, &T, bool),
) -> u64 {
    let rig = Rig::<D>::new(64);
    for step in 0.. {
        for end in [step + 1, step + 2, u64::MAX] {
            let (subject, faults) = (prepare(&rig), rig.mapper.faults());
            rig.mapper.fail(step..end);
            let outcome = work(&subject);
            rig.mapper.fail(0..0);
            assert_eq!(outcome.is_ok(), rig.mapper.faults() == faults, "{outcome:?}");
            if outcome.is_ok() {
                return step;
            }
            rig.used();
            check(&rig, &subject, end == step + 1);
            work(&subject).unwrap();
            drop(subject);
            assert_eq!(rig.used(), 0);
        }
    }
    unreachable!()
}

pub(crate) fn a_failure_at_any_step_of_allocate_leaks_no_page<D: Device>() {
    let prepare = |rig: &Rig<D>| {
        let model = rig.awake_model();
        let live = model.kv().allocate(1).unwrap();
        rig.mark(model.kv(), &live);
        (model, live)
    };
    let steps = at_every_step(
        prepare,
        |(model, _)| model.kv().allocate(2 * PER_PAGE).map(drop),
        |rig, (model, live), is_undone| {
            let kv = model.kv();
            if !is_undone {
                kv.trim().unwrap();
            }
            assert_eq!((rig.used(), rig.resident(kv)), (AWAKE, vec![1; LAYERS]));
            assert!(kv.usage().blocks == 1 && rig.is_marked(kv, live));
        },
    );
    assert_eq!(steps, 1 + 2 * LAYERS as u64);
}

pub(crate) fn a_failure_at_any_step_of_trim_leaks_no_page<D: Device>() {
    let prepare = |rig: &Rig<D>| {
        let kv = rig.allocator(|options| options.min_pages = 0);
        kv.free(&kv.allocate(2 * PER_PAGE).unwrap()).unwrap();
        kv
    };
    let steps = at_every_step(
        prepare,
        |kv| kv.trim(),
        |rig, kv, _| {
            // A page that is left in only some layers is made whole before it is given out.
            let blocks = kv.allocate(1).unwrap();
            rig.mark(kv, &blocks);
            kv.trim().unwrap();
            assert!(rig.is_marked(kv, &blocks) && rig.used() == LAYERS);
        },
    );
    assert_eq!(steps, 2 * LAYERS as u64);
}

pub(crate) fn a_failure_at_any_step_of_sleep_leaks_no_page<D: Device>() {
    let steps = at_every_step(
        |rig: &Rig<D>| rig.awake_model(),
        |model| model.sleep(LONG),
        |rig, model, is_alone| {
            assert!(!model.is_awake() && rig.used() > 0);
            if is_alone {
                assert_eq!(rig.used(), 1);
                model.sleep(LONG).unwrap();
            } else {
                drop(rig.budget.take(64).unwrap());
            }
            assert_eq!(rig.used(), 0);
        },
    );
    assert_eq!(steps, AWAKE as u64);
}

pub(crate) fn a_wake_unmaps_what_sleep_failed_to<D: Device>() {
    let rig = Rig::<D>::new(64);
    let model = rig.awake_model();
    model.kv().allocate(3 * PER_PAGE).unwrap();
    rig.mapper.fail(0..u64::MAX);
    model.sleep(LONG).unwrap_err();
    rig.mapper.fail(0..0);
    model.wake().unwrap();
    assert_eq!(rig.used(), AWAKE);
}

pub(crate) fn a_failure_at_any_step_of_wake_leaks_no_page<D: Device>() {
    let steps = at_every_step(
        |rig: &Rig<D>| [rig.model(), rig.model()],
        |[first, second]| wake(&[first, second]),
        |rig, ranks, is_undone| {
            assert!(!ranks.iter().any(Model::is_awake));
            if !is_undone {
                ranks.iter().for_each(|rank| rank.sleep(LONG).unwrap());
            }
            assert_eq!(rig.used(), 0);
        },
    );
    assert_eq!(steps, 2 * (1 + AWAKE as u64));
}

pub(crate) fn a_failure_at_any_step_of_drop_leaks_no_page<D: Device>() {
    let rig = Rig::<D>::new(64);
    for step in 0..=AWAKE as u64 {
        let model = rig.awake_model();
        rig.mapper.fail(step..step + 1);
        drop(model);
        assert_eq!((rig.mapper.faults(), rig.used()), (step + 1, 0));
    }
}

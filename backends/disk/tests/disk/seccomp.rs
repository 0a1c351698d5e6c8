//! Makes the kernel refuse a system call, on one thread and those that it starts.

use std::{env::consts::ARCH, thread};

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Runs `test` where `call` fails with `errno`: always, or when one argument compares so.
pub(crate) fn refusing(
    call: i64,
    when: Option<(u8, SeccompCmpOp, usize)>,
    errno: i32,
    test: impl Fn() + Sync,
) {
    let rule = when.map(|(argument, comparison, value)| {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value as u64);
        SeccompRule::new(vec![condition.unwrap()]).unwrap()
    });
    let (rules, refuse) =
        ([(call, Vec::from_iter(rule))].into(), SeccompAction::Errno(errno as u32));
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, ARCH.try_into().unwrap());
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            seccompiler::apply_filter(&program).unwrap();
            test();
        });
    });
}

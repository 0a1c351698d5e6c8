//! A listener in Rust, as the host sees it.

use std::fs;

use kvrack_backend::{Change, Event, ListenerFactory, Reason};

use super::*;

fn factory() -> Arc<dyn ListenerFactory> {
    let plugin = Plugin::load(&kvrack_tests::plugin("kvrack-plugin-unruly-listener")).unwrap();
    assert!(!plugin.is_backend() && plugin.capabilities().is_empty());
    plugin.listeners().unwrap()
}

#[test]
fn a_listener_hears_everything_unchanged_and_goes_on_after_a_panic() {
    use Reason::*;
    let removals = [Evicted, Cleared, Damaged, Missing, WriteFailed, Expired, Other];
    let changes = [Change::Stored, Change::Hit].into_iter().chain(removals.map(Change::Removed));
    let events = Vec::from_iter(changes.map(|it| Event::new(it, "ram".into(), key("a"), 99)));
    let lines = String::from_iter(events.iter().map(|event| format!("{event:?}\n")));

    for function in ["none", "on_event", "on_lost", "drop"] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let options = json!({"path": file.path(), "panic_in": function});
        let mut listener = factory().open(&settings(options)).unwrap();
        listener.on_lost(5);
        events.iter().for_each(|event| listener.on_event(event));
        drop(listener);
        assert_eq!(fs::read_to_string(&file).unwrap(), format!("lost 5\n{lines}dropped\n"));
    }
}

#[test]
fn a_panic_before_a_listener_is_open_is_an_error() {
    let panic_in = |function| settings(json!({ "panic_in": function }));
    assert_internal(&factory().describe(&panic_in("describe")).unwrap_err(), "as ordered");
    assert_internal(&factory().open(&panic_in("open")).err().unwrap(), "as ordered");
}

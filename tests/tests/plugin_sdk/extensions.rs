//! Each extension, from a backend in Rust to the host.

use std::time::Duration;

use kvrack::{Config, Manager, Namespace, Wait};
use kvrack_backend::{Capability, Cursor, KeyFilter, Listing, Location, Segment};
use tempfile::TempDir;

use super::*;

const EVERYTHING: KeyFilter = KeyFilter { mask: 0, bits: 0 };

async fn able() -> Arc<dyn Backend> {
    plugin().open(&settings(json!({"able": true}))).await.unwrap()
}

async fn put(backend: &Arc<dyn Backend>, name: &str, payload: Buffer) -> Result<()> {
    backend.put(vec![Record { key: key(name), header: Header::default(), payload }]).await.remove(0)
}

/// A manager over the backend, which has stored one chunk for each token.
async fn manager_with(tokens: &[u32]) -> (Manager, TempDir) {
    let (state, library) = (TempDir::new().unwrap(), kvrack_tests::plugin("kvrack-plugin-unruly"));
    let tier = json!({"library": library, "capacity": "1MiB", "options": {"able": true}});
    let config = json!({"state_dir": state.path(), "pool": {"staging": "8MiB"}, "tiers": [tier]});
    let manager = kvrack::builder(Config::from_value(config).unwrap()).open().await.unwrap();
    for token in tokens {
        manager.put(&chain(*token), &[b"chunk"], Wait::ForRoom).await.unwrap();
        manager.flush().await.unwrap();
    }
    (manager, state)
}

fn chain(token: u32) -> kvrack::Chain {
    Namespace::builder("model").chunk_tokens(1).build().unwrap().chain(&[token]).unwrap()
}

#[test]
fn a_plugin_has_the_capabilities_of_its_factory() {
    use Capability::*;
    assert_eq!(
        plugin().capabilities(),
        [Segments, Devices, Expiry, Purge, Metrics, Drops, Headers, Wipe]
    );
    let cpu = Plugin::load(&kvrack_tests::plugin("kvrack-plugin-cpu")).unwrap();
    assert_eq!(cpu.capabilities(), [Resize]);
}

#[tokio::test]
async fn each_backend_of_a_plugin_has_its_own_flags() {
    let flags = |backend: Arc<dyn Backend>| {
        let info = backend.info();
        (info.registers_segments, info.takes_device_buffers, info.drops_records, info.expiry)
    };
    assert_eq!(flags(able().await), (true, true, true, Some(Duration::from_secs(900))));
    assert_eq!(flags(open().await), (false, false, false, None));
}

#[tokio::test]
async fn a_backend_that_does_not_offer_a_resize_refuses_one() {
    let backend = open().await;
    assert!(!backend.info().resizable);
    assert_eq!(backend.resize(1).await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn a_segment_stays_mapped_until_it_is_unregistered() {
    let (backend, mapping) = (able().await, Arc::new(BufferMut::zeroed(4096)));
    let (span, watch) = (mapping.span(), Arc::downgrade(&mapping));
    // SAFETY: the span is that of the mapping.
    let segment = unsafe { Segment::new(7, span, Location::Cuda(3), mapping, watch.clone()) };
    let told = format!("register {segment:?} at {}", span.addr());
    backend.register(segment).await.unwrap();
    assert_eq!(backend.info().notices, [told]);

    assert_eq!(backend.unregister(8).await, Err(Error::input("no segment 8")));
    assert_eq!(watch.strong_count(), 1);
    backend.unregister(7).await.unwrap();
    assert_eq!(watch.strong_count(), 0);
}

#[tokio::test]
async fn a_buffer_on_a_device_arrives_as_one() {
    struct OnDevice(BufferMut);
    // SAFETY: nothing reads memory that is on a device.
    unsafe impl Memory for OnDevice {
        fn span(&self) -> NonNull<[u8]> {
            self.0.span()
        }

        fn payload_len(&self) -> usize {
            self.0.len()
        }

        fn location(&self) -> Location {
            Location::Cuda(3)
        }
    }
    let error = put(&able().await, "a", Buffer::new(OnDevice(BufferMut::zeroed(8)))).await;
    assert!(error.unwrap_err().to_string().contains("on CUDA device 3"));
}

#[tokio::test]
async fn touches_reach_a_backend_whose_records_expire() {
    let (backend, keys) = (able().await, [key("a"), key("b")]);
    assert_eq!(backend.touch(keys.into()).await, [Ok(()), Ok(())]);
    assert_eq!(backend.info().notices, keys.map(|key| format!("touch {key}")));
}

#[tokio::test]
async fn headers_come_only_from_a_backend_that_gives_them() {
    let (backend, header) = (able().await, Header::new(b"header").unwrap());
    let record = Record { key: key("a"), header: header.clone(), payload: vec![1; 3].into() };
    assert_eq!(
        (backend.info().gives_headers, backend.put(vec![record]).await),
        (true, vec![Ok(())])
    );
    let listing = Listing { key: key("a"), header, len: 3 };
    assert_eq!(backend.headers(vec![key("b"), key("a")]).await, [Ok(None), Ok(Some(listing))]);

    let other = open().await;
    assert!(!other.info().gives_headers);
    let error = other.headers(vec![key("a")]).await.remove(0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn a_wipe_reaches_the_backend() {
    let backend = able().await;
    backend.wipe().await.unwrap();
    assert_eq!(backend.info().notices, ["wipe"]);
}

#[tokio::test]
async fn a_purge_goes_in_steps_and_spares_other_keys() {
    let (backend, names) = (able().await, ["a1", "b1", "a2"]);
    for name in names {
        put(&backend, name, vec![1].into()).await.unwrap();
    }
    let filter = KeyFilter { mask: 0xff << 56, bits: u64::from(b'a') << 56 };
    let mut cursor = Cursor::default();
    for expected in [(1, Some(Cursor::at(1))), (1, Some(Cursor::at(2))), (0, None)] {
        let step = backend.purge(filter, cursor).await.unwrap();
        assert_eq!((step.count, step.next.clone()), expected);
        cursor = step.next.unwrap_or_default();
    }
    assert_eq!(backend.contains(names.map(key).into()).await, [Ok(None), Ok(Some(1)), Ok(None)]);
}

#[tokio::test]
async fn a_panic_in_an_extension_spares_the_host() {
    let backend = open().await;
    assert_internal(&backend.purge(EVERYTHING, Cursor::default()).await.unwrap_err(), "as ordered");
    assert_eq!(backend.metrics(), []);
    assert_eq!(order(&backend, "").await, Ok(false));
}

#[tokio::test]
async fn the_status_has_the_sound_metrics_and_every_put_lay_in_a_registered_segment() {
    let (manager, _state) = manager_with(&[1, 2]).await;
    let metrics = manager.status().await.unwrap().tiers.remove(0).metrics;
    assert_eq!(metrics, [("registered_puts_total".into(), 2.0)].into());
}

#[tokio::test]
async fn dropped_records_leave_the_index() {
    let (manager, _state) = manager_with(&[1, 2, 3, 4, 5]).await;
    let noticed = async {
        while manager.status().await.unwrap().tiers[0].chunks > 3 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), noticed).await.unwrap();
    for (token, hits) in [(1, 0), (2, 0), (3, 1), (4, 1), (5, 1)] {
        assert_eq!(manager.lookup(&chain(token)).await.chunks(), hits, "{token}");
    }
}

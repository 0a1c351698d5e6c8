//! The conformance suite's check of device buffers, on a sound backend and on broken ones.

use std::sync::Arc;

use kvrack::conformance::{Report, run};
use kvrack_backend::*;
use kvrack_tests::cuda::DeviceMemory;
use serde_json::json;

use crate::{
    rig::folder,
    stand_in::{factory, library, turn},
};

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    None,
    /// It refuses a put from a device.
    HostOnly,
    /// A get writes to the device at this offset from its buffer's end.
    WritesAt(isize),
}

struct Buggy<T>(T, Bug);

#[async_trait]
impl Factory for Buggy<kvrack_gds::GdsFactory> {
    fn name(&self) -> &str {
        "buggy"
    }

    fn capabilities(&self) -> &[Capability] {
        self.0.capabilities()
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        self.0.describe(settings)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let sound = self.0.open(settings).await?;
        Ok(if self.1 == Bug::None { sound } else { Arc::new(Buggy(sound, self.1)) })
    }
}

#[async_trait]
impl Backend for Buggy<Arc<dyn Backend>> {
    fn info(&self) -> Info {
        let mut info = self.0.info();
        (info.registers_segments, info.resizable) = (false, false);
        info
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        match records.iter().find_map(|record| record.payload.bytes().err()) {
            Some(error) if self.1 == Bug::HostOnly => vec![Err(error); records.len()],
            _ => self.0.put(records).await,
        }
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let answers = self.0.get(reads).await;
        for Found { buffer, len, .. } in answers.iter().flatten().flatten() {
            if let (Bug::WritesAt(offset), Location::Cuda(device)) = (self.1, buffer.location()) {
                let at = (buffer.span().addr().get() + len).strict_add_signed(offset);
                DeviceMemory::borrowed(device, at as u64, 8).write(0, b"misplace");
            }
        }
        answers
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        self.0.contains(keys).await
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.0.remove(keys).await
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        self.0.scan(cursor).await
    }

    async fn flush(&self) -> Result<()> {
        self.0.flush().await
    }

    async fn close(&self) -> Result<()> {
        self.0.close().await
    }
}

async fn suite(bug: Bug) -> Report {
    let folder = folder();
    let options = json!({"path": folder.path(), "cufile": library()});
    run(&Buggy(factory(), bug), &Settings::new("test", Some(8 << 20), options)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn gds_passes_with_device_buffers_and_each_bug_with_them_fails() {
    let (driver, knobs) = turn();
    if driver.stand_in().is_none() {
        return;
    }
    let report = suite(Bug::None).await;
    report.assert_passed();
    assert!(report.passed.contains(&"device_buffers") && knobs.device_bytes.get() > 0, "{report}");

    for (bug, problem) in [
        (Bug::HostOnly, "put: "),
        (Bug::WritesAt(-8), "came back different from byte 299993 on"),
        (Bug::WritesAt(8192), "device memory was written outside the buffers"),
    ] {
        let report = suite(bug).await;
        let [failure] = &report.failed[..] else { panic!("{report}") };
        assert!(failure.check == "device_buffers" && failure.problem.contains(problem), "{report}");
    }
}

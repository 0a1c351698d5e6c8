//! The contract of every backend, and records past cuFile's limits.

use std::path::Path;

use kvrack_backend::{Factory, Settings};
use kvrack_gds::GdsFactory;
use kvrack_loader::Plugin;
use kvrack_tests::{nvidia, plugin};
use serde_json::{Value, json};

use crate::rig::{Disk, KIB, MIB, folder, record, samples};

async fn conforms(factory: &dyn Factory, mut options: Value) {
    let folder = folder();
    options["cufile"] = json!(nvidia::cufile());
    let mut settings = Settings::new("gds", Some(64 << 20), options);
    settings.base_dir = folder.path().to_owned();
    kvrack_conformance::run(factory, &settings).await.assert_passed();
}

#[tokio::test(flavor = "multi_thread")]
async fn it_conforms_when_linked() {
    conforms(&GdsFactory, json!({"path": "store"})).await;
}

#[tokio::test]
async fn it_conforms_through_the_page_cache_in_several_folders() {
    conforms(&GdsFactory, json!({"path": ["a", "b", "c"], "direct": false})).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn it_conforms_as_a_plugin() {
    let plugin = Plugin::load(&plugin("kvrack-plugin-gds")).unwrap();
    conforms(&plugin, json!({"path": "store"})).await;
}

#[test]
fn more_records_than_a_batch_and_a_record_longer_than_a_piece_round_trip() {
    let folder = folder();
    let disk = Disk::open(&folder, 64 * MIB);
    let records = [samples(0..300, 5 * KIB), samples([300], 17 * MIB + 1)].concat();
    disk.put(&records);
    disk.assert_holds(&records);
}

#[test]
fn it_reads_what_a_disk_tier_wrote() {
    let (folder, records) = (folder(), samples(0..5, 5000));
    let settings = Settings::new("nvme", Some(MIB as u64), json!({"path": folder.path()}));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let disk = kvrack_disk::DiskFactory.open(&settings).await.unwrap();
        disk.put(records.iter().copied().map(record).collect()).await;
        disk.close().await.unwrap();
    });
    Disk::open(&folder, MIB).assert_holds(&records);
}

#[test]
fn a_notice_says_whether_cufile_is_in_compatibility_mode() {
    let notices = Disk::open(folder(), MIB).notices();
    let has_no_gpu = !Path::new("/dev/nvidiactl").exists();
    let expected = if has_no_gpu { "is in compatibility mode" } else { "in compatibility mode" };
    assert!(notices.contains(expected), "{notices}");
}

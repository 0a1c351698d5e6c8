//! Format version 1, built here from its specification, stays readable and is what is written.

use std::fs;

use serde_json::json;

use crate::{
    rig::{Disk, MIB, Sample, folder, record},
    subject::{blob, index},
};

const ID: u64 = 0x0123_4567_89ab_cdef;
const NAME: &str = "kvrack-0123456789abcdef.v1.7.blob";

fn page(at: u64, sequence: u64, sample: Sample) -> Vec<u8> {
    let record = record(sample);
    let mut fields = sequence.to_le_bytes().to_vec();
    fields.extend((sample.1 as u32).to_le_bytes());
    fields.extend((record.header.as_bytes().len() as u32).to_le_bytes());
    fields.extend(record.key.as_bytes());
    fields.extend(record.header.as_bytes());
    fields.resize(240, 0);
    let sum = kvrack_kernels::checksum(&[&[ID, 7, at].map(u64::to_le_bytes).concat(), &fields]);
    let mut page = [b"KVRACKPG", &sum.to_le_bytes(), &fields[..]].concat();
    page.resize(4096, 0);
    page.extend(record.payload.bytes().unwrap());
    page.resize(page.len().next_multiple_of(4096), 0);
    page
}

#[test]
fn version_1_is_read_and_written_as_specified() {
    let folder = folder();
    let (first, removed) = (page(0, 5, (1, 5000)), page(12288, 0, (2, 10)));
    fs::write(folder.path().join(NAME), [&first[..], &removed].concat()).unwrap();

    let disk = Disk::open(&folder, MIB);
    disk.assert_lost(0, "rebuilt the index");
    disk.assert_holds(&[(1, 5000)]);
    disk.put(&[(3, 4096)]);
    disk.close();
    assert!(fs::read(blob(&folder, 0)).unwrap() == [first, page(12288, 6, (3, 4096))].concat());
    let expected = json!({
        "version": 1,
        "store_id": "0123456789abcdef",
        "owner": format!("process {}, tier \"nvme\"", std::process::id()),
        "geometry": {"block_bytes": 4096, "blob_bytes": 262_144, "capacity_bytes": MIB},
        "blobs": [{"file": NAME, "bytes": 20480, "pages": 2}],
    });
    assert_eq!(index(&folder), expected);
}

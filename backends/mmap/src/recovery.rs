//! Opening a folder: finds the pages in its blobs, the same way after a crash as after a clean
//! shutdown. It reads one block of each page.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use kvrack_backend::{Header, Info, Key, Result};
use kvrack_collections::KeyMap;
use rustix::{
    fs::{Advice, OFlags, SeekFrom, fadvise, seek},
    io::Errno,
};

use crate::{
    blob::{BLOCK, Blob, BlobId},
    claims::Lent,
    config::Config,
    folder::{Contents, Folder},
    head::{Head, page_len},
    index::{self, Index, Listed, VERSION},
    page::Page,
    space::{FOOTPRINT, LARGEST_BLOB, Space},
    store::BlobStore,
};

/// Opens the store, and adds to `info` what the operator should know of it. Blocks.
pub(crate) fn recover(
    path: &Path,
    config: &Config,
    room: u64,
    info: &mut Info,
) -> Result<BlobStore> {
    let (folder, contents) = Folder::lock(path, &config.tier)?;
    folder.locked.check_fits_memory(room + FOOTPRINT.fixed)?;
    folder.check_holes()?;
    info.store_id = Some(format!("{:016x}", folder.store));
    let mut report = |text: String, lost: u32| {
        info.notices.push(format!("{}: {text}", path.display()));
        info.lost_records += u64::from(lost);
    };
    let mut listed = listed_blobs(&contents).unwrap_or_else(|problem| {
        report(format!("rebuilt the index from the blobs, as it was {problem}"), 0);
        Vec::new()
    });

    let mut scans = Vec::new();
    for &number in &contents.blobs {
        let name = folder.blob_name(number);
        let scan = Scan::of(&folder, number).map_err(|it| folder.locked.unusable(&name, it))?;
        let entry = listed.extract_if(.., |it| it.file == name).last();
        let (bytes, pages) = entry.map_or((0, 0), |it| (it.bytes, it.pages));
        let is_short = scan.blob.len < bytes;
        // Without damage, what the index has over the blob was removed since the last flush.
        if is_short || scan.damaged > 0 {
            let lost = pages.saturating_sub(scan.found.len() as u32).max(scan.damaged);
            let state = if is_short { "cut short" } else { "damaged" };
            report(format!("{name} is {state}; records lost: {lost}"), lost);
        }
        scans.push(scan);
    }
    for Listed { file, pages, .. } in listed {
        report(format!("{} is missing; records lost: {pages}", file.escape_debug()), pages);
    }
    assemble(scans, &contents.lent, Space::new(Some(Arc::new(folder)), room, config.blob_size))
}

fn listed_blobs(contents: &Contents) -> Result<Vec<Listed>, String> {
    match &contents.index {
        Some(Ok(text)) => match index::parse(text) {
            Ok(Index { version: VERSION, blobs, .. }) => Ok(blobs),
            Ok(Index { version, .. }) => Err(format!("damaged (it names version {version})")),
            Err(error) => Err(format!("damaged ({error})")),
        },
        Some(Err(error)) => Err(format!("unreadable ({error})")),
        None if contents.blobs.is_empty() => Ok(Vec::new()),
        None => Err("missing".to_owned()),
    }
}

/// Keeps the latest page of each key and those that are still lent, and gives back all else.
fn assemble(scans: Vec<Scan>, lent: &[Lent], mut space: Space) -> Result<BlobStore> {
    let mut latest = HashMap::<Key, u64>::new();
    for (_, head) in scans.iter().flat_map(|scan| &scan.found) {
        let sequence = latest.entry(head.key).or_default();
        *sequence = head.sequence.max(*sequence);
    }
    let last_sequence = latest.values().copied().max().unwrap_or(0);

    let lent: BTreeMap<_, _> = lent.iter().map(|it| ((it.blob, it.start), it)).collect();

    let (mut pages, mut blobs) = (KeyMap::default(), Vec::new());
    for Scan { blob, found, .. } in scans {
        space.add(blob.clone());
        let lent = lent.range((blob.id.number, 0)..=(blob.id.number, u64::MAX));
        let mut kept = still_lent(&blob, lent.map(|(_, lent)| *lent));
        for (start, Head { sequence, len, key, header }) in found {
            if latest.get(&key) != Some(&sequence) {
                continue;
            }
            let claim = match kept.range(..start + page_len(len)).next_back() {
                Some((_, (_, it))) if (it.start, it.len) == (start, len) => it.claim.clone(),
                // Only another program could have put a head across a loan.
                Some((_, (_, it))) if it.bytes().end > start => continue,
                _ => Arc::default(),
            };
            latest.remove(&key);
            kept.insert(start, (Some(key), Page { blob: blob.clone(), start, len, header, claim }));
        }
        let (mut gaps, mut end) = (Vec::new(), 0);
        for (key, page) in kept.into_values() {
            gaps.push(end..page.start);
            end = page.bytes().end;
            space.take(&page);
            if let Some(key) = key {
                space.count(&page, 1);
                pages.insert(*key.as_bytes(), Arc::new(page));
            } else {
                space.retired.push(Arc::new(page));
            }
        }
        // A file that was cut short may end with a part of a block.
        gaps.push(end..blob.len + BLOCK);
        // Were a dropped head to come back after a power loss, it could hide the pages after it.
        let freed = gaps.iter().try_for_each(|gap| blob.punch(gap));
        freed.and_then(|()| blob.file.sync_data()).map_err(|it| space.failed("opening", it))?;
        blobs.push(blob);
    }
    blobs.iter().for_each(|blob| space.delete_if_empty(blob));
    space.update_index();
    Ok(BlobStore::new(space, pages, last_sequence))
}

/// By their starts, and with no key until a record is found in them.
fn still_lent<'a>(
    blob: &Arc<Blob>,
    lent: impl Iterator<Item = &'a Lent>,
) -> BTreeMap<u64, (Option<Key>, Page)> {
    let page = |&Lent { start, len, ref claim, .. }: &Lent| {
        let (header, claim) = (Header::default(), claim.upgrade()?);
        Some(Page { blob: blob.clone(), start, len, header, claim })
    };
    let whole = lent.filter_map(page).filter(|page| page.bytes().end <= blob.len);
    whole.map(|page| (page.start, (None, page))).collect()
}

/// What is in one blob.
struct Scan {
    blob: Arc<Blob>,
    /// Each record's head, by its page's start, in order.
    found: Vec<(u64, Head)>,
    /// Pages that are cut off, and runs of bytes that belong to no page.
    damaged: u32,
}

impl Scan {
    fn of(folder: &Folder, number: u16) -> io::Result<Self> {
        let file = folder.locked.open(&folder.blob_name(number), OFlags::RDWR)?;
        let len = file.metadata()?.len().min(LARGEST_BLOB) / BLOCK * BLOCK;
        let blob = Arc::new(Blob::map(BlobId { store: folder.store, number }, file, len)?);
        let mut scan = Self { blob: blob.clone(), found: Vec::new(), damaged: 0 };
        // Reading ahead would read the payloads.
        fadvise(&blob.file, 0, None, Advice::Random)?;
        scan.walk(&blob)?;
        fadvise(&blob.file, 0, None, Advice::Normal)?;
        Ok(scan)
    }

    fn walk(&mut self, blob: &Blob) -> io::Result<()> {
        let (mut at, mut next_hole, mut is_in_damage) = (0, 0, false);
        let mut block = [0; BLOCK as usize];
        loop {
            if at >= next_hole {
                at = match seek(&blob.file, SeekFrom::Data(at)) {
                    Err(Errno::NXIO) => return Ok(()),
                    data => data? / BLOCK * BLOCK,
                };
                next_hole = seek(&blob.file, SeekFrom::Hole(at))?;
            }
            if at >= blob.len {
                return Ok(());
            }
            let is_read = blob.file.read_exact_at(&mut block, at).is_ok();
            let Some(head) = Head::decode(&block, blob.id, at).filter(|_| is_read) else {
                if !is_in_damage && (!is_read || block != [0; BLOCK as usize]) {
                    (is_in_damage, self.damaged) = (true, self.damaged + 1);
                }
                at += BLOCK;
                continue;
            };
            let page = at..at + page_len(head.len);
            (at, is_in_damage) = (page.end, false);
            if head.sequence == Head::NO_RECORD {
                continue;
            }
            // A copy of the folder may have holes for zeros, and reading one can need space.
            if page.end <= blob.len && (page.end <= next_hole || blob.reserve(&page).is_ok()) {
                self.found.push((page.start, head));
            } else {
                self.damaged += 1;
            }
        }
    }
}

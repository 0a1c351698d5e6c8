//! The tiers on this host, in the order in which LMCache looks in them.

use kvrack_backend::Result;
use serde_json::{Value, json};

use super::{
    flags::{ADAPTERS, SERVER_RAM},
    setting::{Setting, Settings, note},
    yaml,
};

const DEFAULT_CPU_GIB: f64 = 5.0;
const CHOSEN_CAPACITY: &str = "100GiB";
const CHOSEN_FOLDER: &str = "~/.cache/kvrack";

pub(super) fn tiers(settings: &mut Settings, ranks: u32) -> Result<Vec<Value>> {
    let is_server = is_server(settings);
    let cpu = if is_server { server_cpu(settings)? } else { cpu(settings, ranks)? };
    let disk = disk(settings, ranks)?;
    if (cpu.is_some() && !is_server) || disk.is_some() {
        let what = match ranks {
            1 => "these are for one, so give --ranks N if this host runs more".to_owned(),
            _ => format!("these are {ranks} times as large"),
        };
        note(format_args!("LMCache's sizes are for each rank and kvrack's for the host; {what}"));
    }
    Ok([cpu, nixl(settings)?, disk, gds(settings)?].into_iter().flatten().collect())
}

/// Whether these are the settings of `lmcache server`, and not of LMCache inside an engine.
pub(super) fn is_server(settings: &Settings) -> bool {
    [SERVER_RAM, ADAPTERS, "--l1-manager"].iter().any(|flag| settings.0.contains_key(*flag))
}

/// The server's size is for the whole host already.
fn server_cpu(settings: &mut Settings) -> Result<Option<Value>> {
    let gib = settings.number(SERVER_RAM)?.filter(|gib| *gib > 0.0);
    Ok(gib.map(|gib| json!({"type": "cpu", "capacity": size(gib)})))
}

fn cpu(settings: &mut Settings, ranks: u32) -> Result<Option<Value>> {
    if settings.flag("local_cpu")? == Some(false) {
        if let Some(size) = settings.take("max_local_cpu_size") {
            size.note("not carried over: without local_cpu it is only staging; see pool.staging");
        }
        return Ok(None);
    }
    let gib = settings.number("max_local_cpu_size")?.unwrap_or_else(|| {
        note(format_args!("the cpu tier is LMCache's default, {DEFAULT_CPU_GIB} GiB for a rank"));
        DEFAULT_CPU_GIB
    });
    Ok((gib > 0.0).then(|| json!({"type": "cpu", "capacity": size(gib * f64::from(ranks))})))
}

fn disk(settings: &mut Settings, ranks: u32) -> Result<Option<Value>> {
    let Some(place) = settings.take("local_disk") else { return Ok(None) };
    // Helm charts write a boolean where the path belongs.
    let switch = place.switch();
    if switch == Some(false) {
        place.note("counts as off, though LMCache takes it for a folder's name");
        return Ok(None);
    }
    let Some(gib) = settings.number("max_local_disk_size")?.filter(|gib| *gib > 0.0) else {
        place.note("not carried over: LMCache does not use it without a max_local_disk_size");
        return Ok(None);
    };
    let path = if switch == Some(true) {
        place.note(format_args!("names no folder, so options.path is {CHOSEN_FOLDER}"));
        json!(CHOSEN_FOLDER)
    } else {
        folders(&place, &place.list()?)?
    };
    let capacity = size(gib * f64::from(ranks));
    let tier = json!({"type": "disk", "capacity": capacity, "options": {"path": path}});
    with_direct(tier, settings, "extra_config.use_odirect").map(Some)
}

fn gds(settings: &mut Settings) -> Result<Option<Value>> {
    let Some(place) = settings.take("gds_path") else { return Ok(None) };
    let library = settings.text("gds_backend")?;
    let is_cufile = library.is_none_or(|name| name.eq_ignore_ascii_case("cufile"));
    let backend = if settings.flag("use_gds")? != Some(false) && is_cufile {
        "gds"
    } else {
        place.note("becomes a disk tier, since it does not go through cuFile");
        "disk"
    };
    let tier = unbounded(backend, &place, &place.list()?)?;
    with_direct(tier, settings, "extra_config.use_direct_io").map(Some)
}

fn nixl(settings: &mut Settings) -> Result<Option<Value>> {
    let switch = settings.take("extra_config.enable_nixl_storage");
    let Some(switch) = switch else { return Ok(None) };
    if !switch.flag()? {
        return Ok(None);
    }
    let plugin = settings.text("extra_config.nixl_backend")?.unwrap_or("POSIX".into());
    let plugin = plugin.to_uppercase();
    if !["POSIX", "GDS", "GDS_MT", "HF3FS"].contains(&plugin.as_str()) {
        switch.note("not carried over: a nixl tier keeps files; for objects, add an s3 tier");
        return Ok(None);
    }
    let place = (settings.take("extra_config.nixl_path"))
        .ok_or_else(|| switch.mistake("has no folder; add nixl_path"))?;
    let mut tier = unbounded("nixl", &place, &place.list()?)?;
    tier["options"]["plugin"] = json!(plugin);
    with_direct(tier, settings, "extra_config.use_direct_io").map(Some)
}

/// A tier for folders in which LMCache counts no bytes.
fn unbounded(backend: &str, place: &Setting, paths: &[String]) -> Result<Value> {
    let path = folders(place, paths)?;
    place.note(format_args!(
        "LMCache had no capacity for it, so {CHOSEN_CAPACITY} is chosen; set the {backend} tier's own"
    ));
    Ok(json!({"type": backend, "capacity": CHOSEN_CAPACITY, "options": {"path": path}}))
}

pub(super) fn with_direct(mut tier: Value, settings: &mut Settings, key: &str) -> Result<Value> {
    if let Some(direct) = settings.flag(key)? {
        tier["options"]["direct"] = json!(direct);
    }
    Ok(tier)
}

pub(super) fn folders(place: &Setting, paths: &[String]) -> Result<Value> {
    let mut folders = Vec::new();
    for path in paths {
        let path = path.strip_prefix("file://").or(path.strip_prefix("file:")).unwrap_or(path);
        if path.contains("://") {
            return Err(place.mistake("is not a folder; write a path, or file:///path"));
        }
        folders.push(place.literal(path)?);
    }
    if folders.iter().any(|folder| !folder.starts_with(['/', '~'])) {
        place.note("a relative path now starts at the config's folder, and not the engine's");
    }
    if folders.iter().any(|folder| folder.starts_with('~')) {
        place.note("~ is now the home of the user who runs kvrack");
    }
    Ok(yaml::one_or_list(&folders))
}

/// So many GiB, to the nearest MiB.
pub(super) fn size(gib: f64) -> String {
    match ((gib * 1024.0).round() as u64).max(1) {
        mib if mib.is_multiple_of(1024) => format!("{}GiB", mib / 1024),
        mib => format!("{mib}MiB"),
    }
}

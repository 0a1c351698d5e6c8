//! A small ext4 file system in an image file.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{Result, tool};

/// The length of an image.
pub(crate) const SIZE: usize = 64 << 20;
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub(crate) fn format(image: &Path) -> Result {
    tool("mkfs.ext4 -q -F -b 4096 -m 0 -E nodiscard,lazy_itable_init=0", &[image]).map(drop)
}

/// Mounts, which end when this drops.
pub(crate) struct Volume(Vec<PathBuf>);

impl Volume {
    pub(crate) fn mount(image: &Path, folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder)?;
        tool("mount -t ext4 -o loop", &[image, folder])?;
        Ok(Self(vec![folder.to_owned()]))
    }

    /// As after a reboot: this mount namespace also gets a new boot id.
    pub(crate) fn boot(image: &Path, folder: &Path) -> Result<Self> {
        let (mut volume, id) = (Self::mount(image, folder)?, folder.with_extension("boot_id"));
        fs::write(&id, format!("{:032x}\n", fastrand::u128(..)))?;
        tool("mount --bind", &[&id, Path::new(BOOT_ID)])?;
        volume.0.push(BOOT_ID.into());
        Ok(volume)
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        for mount in &self.0 {
            // A killed server's io_uring lets go of its files a moment after the process has gone.
            let mut attempts = (0..1000).map(|_| tool("umount", &[mount]));
            assert!(attempts.any(|it| it.is_ok()), "cannot unmount {}", mount.display());
        }
    }
}

//! Telling Redis about settings.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use redis_module::raw;

use super::{OK, Setup};

/// A module config, whose value starts as its default.
pub struct Setting {
    pub name: &'static CStr,
    pub values: Values,
    pub value: AtomicI64,
}

pub enum Values {
    Between(i64, i64),
    YesOrNo,
    /// `auto`, which is -1, or a count up to this.
    AutoOrUpTo(u8),
}

impl Setup<'_> {
    /// Registers the settings, and takes their values from the server's configuration.
    pub fn register_settings(self, settings: &[&'static Setting]) -> Result<()> {
        for &setting in settings {
            let (name, default) = (setting.name.as_ptr(), setting.value.load(Relaxed));
            let data = std::ptr::from_ref(setting).cast_mut().cast();
            // SAFETY: the context is live, the private data is static, and Redis copies the lists.
            let status = unsafe {
                match setting.values {
                    Values::Between(min, max) => api!(RedisModule_RegisterNumericConfig)(
                        self.ctx().0,
                        name,
                        default,
                        0,
                        min,
                        max,
                        Some(get),
                        Some(set),
                        None,
                        data,
                    ),
                    Values::YesOrNo => api!(RedisModule_RegisterBoolConfig)(
                        self.ctx().0,
                        name,
                        default as c_int,
                        0,
                        Some(get),
                        Some(set),
                        None,
                        data,
                    ),
                    Values::AutoOrUpTo(max) => {
                        let max = c_int::from(max);
                        let numbers: Vec<_> = (-1..=max).collect();
                        let counts = (0..=max).map(|count| super::one_line(&count.to_string()));
                        let words: Vec<_> = [c"auto".into()].into_iter().chain(counts).collect();
                        let mut words: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
                        api!(RedisModule_RegisterEnumConfig)(
                            self.ctx().0,
                            name,
                            default as c_int,
                            0,
                            words.as_mut_ptr(),
                            numbers.as_ptr(),
                            max + 2,
                            Some(get),
                            Some(set),
                            None,
                            data,
                        )
                    }
                }
            };
            ensure!(
                status == OK,
                "the server refused the setting {:?}",
                setting.name
            );
        }
        // SAFETY: the context is live.
        let status = unsafe { api!(RedisModule_LoadConfigs)(self.ctx().0) };
        ensure!(status == OK, "a fencepost setting is invalid");
        Ok(())
    }
}

unsafe extern "C" fn get<T: TryFrom<i64> + Default>(_: *const c_char, setting: *mut c_void) -> T {
    // SAFETY: the private data is a static setting.
    let setting = unsafe { &*setting.cast::<Setting>() };
    setting.value.load(Relaxed).try_into().unwrap_or_default()
}

unsafe extern "C" fn set<T: Into<i64>>(
    _: *const c_char,
    value: T,
    setting: *mut c_void,
    _: *mut *mut raw::RedisModuleString,
) -> c_int {
    // SAFETY: the private data is a static setting.
    let setting = unsafe { &*setting.cast::<Setting>() };
    setting.value.store(value.into(), Relaxed);
    OK
}

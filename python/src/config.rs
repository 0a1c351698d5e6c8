//! A config from a path or a dict.

use std::path::PathBuf;

use kvrack::Config;
use pyo3::{
    prelude::*,
    types::{PyBool, PyFloat, PyInt, PyList, PyMapping, PyTuple},
};
use serde_json::Value;

use crate::error::{ConfigError, OrRaise, type_name};

// The config's own limits, which also end a dict that contains itself.
const MAX_DEPTH: usize = 32;
const MAX_BYTES: usize = 1 << 20;

pub(crate) fn read(py: Python<'_>, config: Option<&Bound<'_, PyAny>>) -> PyResult<Config> {
    let file = match config {
        None => None,
        Some(dict) if dict.cast::<PyMapping>().is_ok() => {
            let value = Reader::default().value(dict)?;
            return py.detach(|| Config::from_value(value)).or_raise();
        }
        Some(path) => Some(path.extract::<PathBuf>().map_err(|_| {
            let given = type_name(path);
            ConfigError::new_err(format!("the config is of type {given}; give a path or a dict"))
        })?),
    };
    py.detach(|| Config::load(file.as_deref())).or_raise()
}

#[derive(Default)]
struct Reader {
    /// The steps to the value that is being read, such as `.tiers` and `[0]`.
    path: Vec<String>,
    /// The least that would spell what has been read. One `str` may stand in many places.
    bytes: usize,
}

impl Reader {
    fn value(&mut self, object: &Bound<'_, PyAny>) -> PyResult<Value> {
        self.bytes += 1;
        if self.path.len() > MAX_DEPTH || self.bytes > MAX_BYTES {
            return Err(self.error("past a config's limit of 32 levels or 1 MiB; make it smaller"));
        }
        if let Ok(mapping) = object.cast::<PyMapping>() {
            let entry = |item: Bound<'_, PyAny>| {
                let (key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>) = item.extract()?;
                let key: String = key.extract().map_err(|_| self.error("give str for each key"))?;
                self.bytes += key.len();
                let value = self.inner(format!(".{key}"), &value)?;
                Ok((key, value))
            };
            return mapping.items()?.iter().map(entry).collect();
        }
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            let items = object.try_iter()?.enumerate();
            return items.map(|(index, item)| self.inner(format!("[{index}]"), &item?)).collect();
        }
        let value = scalar(object);
        self.bytes += value.as_ref().and_then(Value::as_str).map_or(0, str::len);
        value.ok_or_else(|| {
            let given = type_name(object);
            self.error(&format!("this {given} has no place in a config; give it as a str"))
        })
    }

    fn inner(&mut self, step: String, object: &Bound<'_, PyAny>) -> PyResult<Value> {
        self.path.push(step);
        let value = self.value(object)?;
        self.path.pop();
        Ok(value)
    }

    fn error(&self, problem: &str) -> PyErr {
        let path = self.path.concat();
        ConfigError::new_err(format!("{}: {problem}", path.get(1..).unwrap_or("the config")))
    }
}

fn scalar(object: &Bound<'_, PyAny>) -> Option<Value> {
    if object.is_none() {
        Some(Value::Null)
    } else if let Ok(boolean) = object.cast::<PyBool>() {
        Some(boolean.is_true().into())
    } else if object.is_instance_of::<PyInt>() {
        serde_json::Number::from_i128(object.extract().ok()?).map(Value::Number)
    } else if let Ok(float) = object.cast::<PyFloat>() {
        serde_json::Number::from_f64(float.value()).map(Value::Number)
    } else {
        // A str, or a path.
        Some(object.extract::<PathBuf>().ok()?.to_str()?.into())
    }
}

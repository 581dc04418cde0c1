//! Which chips the daemon serves. CANN drops the bad part of a list in silence, so each list is
//! checked here.

use anyhow::{Context, Result, anyhow, bail, ensure};
use npud_acl::{Acl, VisibleDeviceId};
use npud_client::VISIBLE_DEVICES;
use npud_text::table::list;

use super::{Config, Misconfigured};

/// The chips that the setting `devices` and `ASCEND_RT_VISIBLE_DEVICES` name.
#[derive(Default)]
pub struct ChipSelection {
    /// Physical ids, and the place that states them.
    stated: Option<(Vec<u32>, String)>,
    /// Logical ids, and the variable's text.
    visible: Option<(Vec<u32>, String)>,
}

impl ChipSelection {
    /// The physical ids that the setting `devices` names.
    pub fn stated_ids(&self) -> Option<&[u32]> {
        self.stated.as_ref().map(|(ids, _)| &ids[..])
    }

    pub fn of(config: &Config) -> Result<Self> {
        let stated = config.stated.get("devices").map(|setting| {
            let (ids, place) = (config.options.devices.clone(), setting.place.clone());
            ensure!(!ids.is_empty(), "{place}: `devices` is empty; name at least one chip");
            let repeated = ids.iter().enumerate().find(|(index, id)| ids[..*index].contains(id));
            match repeated {
                Some((_, id)) => bail!("{place}: `devices` names chip {id} twice"),
                None => Ok((ids, place)),
            }
        });
        let visible = std::env::var_os(VISIBLE_DEVICES).map(|text| {
            let text = text.to_string_lossy().into_owned();
            let ids = parse_visible(&text);
            let ids = ids.map_err(|why| anyhow!("{VISIBLE_DEVICES} is {text:?}, but {why}"))?;
            anyhow::Ok((ids, text))
        });
        let selection = Self { stated: stated.transpose()?, visible: visible.transpose()? };
        if config.options.require_devices && !selection.is_limited() {
            bail!(
                "{}: no chips are named, and this instance may not serve all of them. Add a line \
                 such as `devices = [0, 1]` to its file, above the first [[table]] line. (systemd \
                 ignores a line of an env file that starts with `export`.)",
                config.stated["require-devices"].place
            );
        }
        Ok(selection)
    }

    pub fn is_limited(&self) -> bool {
        self.stated.is_some() || self.visible.is_some()
    }

    /// Returns each selected chip with its physical id. This opens no chip.
    pub fn find(&self, acl: &Acl) -> Result<Vec<(VisibleDeviceId, u32)>> {
        let with_id = |device| Ok((device, acl.physical_id(device)?));
        let seen = acl.devices().and_then(|all| all.into_iter().map(with_id).collect());
        let mut seen: Vec<_> = seen.with_context(|| match &self.visible {
            Some((_, text)) => format!("could not list the NPUs; {VISIBLE_DEVICES} is {text:?}"),
            None => "could not list the NPUs".to_owned(),
        })?;
        if let Some((ids, text)) = &self.visible
            && let Some(absent) = ids.get(seen.len())
        {
            let error = anyhow!("{VISIBLE_DEVICES} is {text:?}, but CANN sees no chip {absent}");
            // If CANN sees no chip at all, the driver may only be late.
            let may_be_late = seen.is_empty() && !acl.is_simulated();
            return Err(if may_be_late { error } else { Misconfigured(error).into() });
        }
        ensure!(!seen.is_empty(), "CANN sees no NPU; `npud serve --sim` needs none");
        let Some((ids, place)) = &self.stated else { return Ok(seen) };
        if let Some(absent) = ids.iter().find(|&id| seen.iter().all(|(_, seen)| seen != id)) {
            let seen = list(seen.iter().map(|(_, id)| *id));
            let limit = self.visible.as_ref();
            let limit = limit.map(|(_, text)| format!(", because {VISIBLE_DEVICES} is {text:?}"));
            bail!(Misconfigured(anyhow!(
                "{place}: `devices` names chip {absent}, but CANN sees only the physical ids {seen}{}",
                limit.unwrap_or_default()
            )));
        }
        seen.retain(|(_, id)| ids.contains(id));
        Ok(seen)
    }
}

fn parse_visible(text: &str) -> Result<Vec<u32>, String> {
    // CANN loses no id to a comma or a space at the end.
    let text = text.trim_end_matches([',', ' ']);
    if text.is_empty() {
        return Err("it must name a chip; list the chips, or unset it".to_owned());
    }
    let id = |item: &str| {
        let id = item.parse().ok().filter(|_| item.bytes().all(|it| it.is_ascii_digit()));
        id.ok_or_else(|| {
            format!("CANN stops reading at {item:?}; write ids with no spaces, as in 4,5,6")
        })
    };
    let ids: Vec<u32> = text.split(',').map(id).collect::<Result<_, _>>()?;
    match ids.windows(2).find(|pair| pair[0] >= pair[1]) {
        Some([one, other]) if one == other => Err(format!("it names chip {one} twice")),
        Some(_) => Err("its ids must ascend".to_owned()),
        None => Ok(ids),
    }
}

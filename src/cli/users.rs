//! Users and groups, as the command line takes them and as listings show them.

pub fn parse_uid(text: &str) -> Result<u32, &'static str> {
    let uid = text.parse().ok().or_else(|| Some(uzers::get_user_by_name(text)?.uid()));
    uid.ok_or("this host has no such user; expected a name or a uid")
}

pub fn parse_gid(text: &str) -> Result<u32, &'static str> {
    let gid = text.parse().ok().or_else(|| Some(uzers::get_group_by_name(text)?.gid()));
    gid.ok_or("this host has no such group; expected a name or a gid")
}

/// The daemon gives an empty name for a uid that has none.
pub fn name_or_number(name: &str, user: &str) -> String {
    stated(name).unwrap_or(user).to_owned()
}

/// JSON has `null` where the API has an empty string.
pub fn stated(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

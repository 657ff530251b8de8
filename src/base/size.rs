//! Sizes as people type and read them. Every unit is binary.

const UNITS: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

pub fn parse_size(text: &str) -> Result<u64, String> {
    let refusal = || format!("{text:?} is not a size; try 4096, 512M or 1.5GiB");
    let upper = text.trim().to_ascii_uppercase();
    let (number, unit) = upper.split_at(upper.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(upper.len()));
    let unit = unit.trim_start();
    let power = match unit {
        "" | "B" => 0,
        _ => {
            let names_it = |letter: &char| matches!(unit.strip_prefix(*letter), Some("" | "B" | "I" | "IB"));
            1 + UNITS.iter().position(names_it).ok_or_else(refusal)?
        }
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.len() > 18 || (power == 0 && fraction.bytes().any(|digit| digit != b'0')) {
        return Err(refusal());
    }
    let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| refusal())?;
    digits
        .checked_mul(1 << (10 * power))
        .and_then(|scaled| i64::try_from(scaled / 10u128.pow(fraction.len() as u32)).ok())
        .map(|bytes| bytes as u64)
        .ok_or_else(|| format!("{text:?} is too large a size"))
}

pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(UNITS.len());
    if power == 0 {
        return format!("{bytes} B");
    }
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}iB", number.trim_end_matches(".0"), UNITS[power - 1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_sizes_as_people_type_them() {
        for (text, bytes) in [
            ("4096", 4096),
            ("512M", 512 * MIB),
            ("512m", 512 * MIB),
            ("1.5GiB", 1536 * MIB),
            ("2GB", 2 * GIB),
            (" 64 kib\r\n", 64 * KIB),
            ("4Gi", 4 * GIB),
            (".5k", 512),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn refuses_nonsense() {
        for text in ["", "M", "-1", "1.5", "1..2G", "1,5G", "12Q", "1e9", "5MM", "99999999P", "é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn prints_the_largest_unit() {
        assert_eq!([0, 1024, 1536 * MIB].map(format_size), ["0 B", "1 KiB", "1.5 GiB"]);
    }
}

//! Two panels in SVG, for bandwidth and for time: lines over size, or bars if there is one size.

use crate::text::{bytes, plain};

/// The first six stay apart for colour-blind readers.
pub const COLOURS: [&str; 12] = [
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288", "#999933",
    "#882255", "#44aa99", "#222222", "#aa4499",
];
pub const BASELINE_COLOUR: &str = "#8a8f98";
const GRID: &str = r##"stroke="#e3e5e8""##;
const HEADING: &str = r##"font-size="14" font-weight="600" fill="#1c2128""##;

const WIDTH: f64 = 1100.0;
const MARGIN: f64 = 28.0;
const PANEL_HEIGHT: f64 = 340.0;
const BAR_PITCH: f64 = 30.0;
/// About the width of a letter.
const LETTER: f64 = 6.8;

pub struct Point {
    pub bytes: u64,
    pub micros: f64,
    pub bandwidth: f64,
}

pub struct Series {
    pub name: String,
    pub colour: &'static str,
    pub dashed: bool,
    pub points: Vec<Point>,
}

pub struct Chart {
    pub title: String,
    pub subtitle: String,
    /// Whether the subtitle must stand out.
    pub warns: bool,
    pub bandwidth: &'static str,
    pub peak: Option<f64>,
    pub bars: bool,
    pub series: Vec<Series>,
}

#[derive(Default)]
struct Canvas(String);

impl Canvas {
    fn text(&mut self, (x, y): (f64, f64), anchor: &str, style: &str, text: &str) {
        self.0 += &format!(
            "<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\" {style}>{}</text>\n",
            escaped(text)
        );
    }

    fn line(&mut self, points: &[(f64, f64)], style: &str) {
        let points = Vec::from_iter(points.iter().map(|(x, y)| format!("{x:.1},{y:.1}"))).join(" ");
        self.0 += &format!("<polyline points=\"{points}\" fill=\"none\" {style}/>\n");
    }
}

fn escaped(text: &str) -> String {
    let text = plain(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

impl Series {
    fn stroke(&self) -> String {
        let dashes = if self.dashed { "6 4" } else { "none" };
        format!(
            r#"stroke="{}" stroke-width="2" stroke-linejoin="round" stroke-dasharray="{dashes}""#,
            self.colour
        )
    }
}

/// An axis: where a value lies, from 0 to 1, and the values that are marked.
struct Scale {
    logarithmic: bool,
    ends: (f64, f64),
    ticks: Vec<f64>,
}

impl Scale {
    /// From zero, in at most six round steps.
    fn linear(most: f64) -> Self {
        let power = 10f64.powf((most / 6.0).log10().floor());
        let step = [1.0, 2.0, 5.0]
            .into_iter()
            .find(|step| step * power * 6.0 >= most)
            .unwrap_or(10.0)
            * power;
        let steps = (most / step).ceil();
        Self {
            logarithmic: false,
            ends: (0.0, steps * step),
            ticks: (0..=steps as u32).map(|i| f64::from(i) * step).collect(),
        }
    }

    /// Over whole powers of ten.
    fn decades((least, most): (f64, f64)) -> Self {
        let low = least.log10().floor() as i32;
        let ticks: Vec<_> = (low..=(most.log10().ceil() as i32).max(low + 1))
            .map(|power| 10f64.powi(power))
            .collect();
        Self {
            logarithmic: true,
            ends: (ticks[0], ticks[ticks.len() - 1]),
            ticks,
        }
    }

    /// From the least size to the greatest, with a few powers of two marked.
    fn sizes(ends: (f64, f64)) -> Self {
        let (low, high) = (ends.0.log2().ceil() as i32, ends.1.log2().floor() as i32);
        let every = [1, 2, 5]
            .into_iter()
            .find(|every| (high - low) / every < 8)
            .unwrap_or(10);
        let powers = (low..=high).filter(|power| power % every == 0);
        let ticks: Vec<_> = powers.map(|power| 2f64.powi(power)).collect();
        Self {
            logarithmic: true,
            ticks: if ticks.len() < 2 {
                vec![ends.0, ends.1]
            } else {
                ticks
            },
            ends,
        }
    }

    fn at(&self, value: f64) -> f64 {
        match self.logarithmic {
            true => (value / self.ends.0).ln() / (self.ends.1 / self.ends.0).ln(),
            false => value / self.ends.1,
        }
    }
}

/// With three significant digits, and no zeros at the end of a fraction.
fn figure(value: f64) -> String {
    let decimals = if value > 0.0 {
        (2.0 - value.log10().floor()).clamp(0.0, 12.0) as usize
    } else {
        0
    };
    let text = format!("{value:.decimals$}");
    if text.contains('.') {
        text.trim_end_matches('0').trim_end_matches('.').to_owned()
    } else {
        text
    }
}

fn time(micros: f64) -> String {
    match micros {
        ..1e3 => format!("{} µs", figure(micros)),
        ..1e6 => format!("{} ms", figure(micros / 1e3)),
        _ => format!("{} s", figure(micros / 1e6)),
    }
}

struct Panel<'a> {
    heading: &'a str,
    value: fn(&Point) -> f64,
    label: fn(f64) -> String,
    logarithmic: bool,
    peak: Option<f64>,
}

impl Chart {
    pub fn svg(&self) -> String {
        let mut canvas = Canvas::default();
        canvas.text(
            (MARGIN, 38.0),
            "start",
            r##"font-size="20" font-weight="600" fill="#1c2128""##,
            &self.title,
        );
        let colour = if self.warns { "#b42318" } else { "#57606a" };
        canvas.text(
            (MARGIN, 60.0),
            "start",
            &format!(r#"font-size="13" fill="{colour}""#),
            &self.subtitle,
        );
        let panels = [
            Panel {
                heading: self.bandwidth,
                value: |point| point.bandwidth,
                label: figure,
                logarithmic: false,
                peak: self.peak,
            },
            Panel {
                heading: "Latency (time per op)",
                value: |point| point.micros,
                label: time,
                logarithmic: true,
                peak: None,
            },
        ];
        let height = match self.bars {
            true => self.draw_bars(&mut canvas, &panels),
            false => self.draw_lines(&mut canvas, &panels),
        };
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" version=\"1.1\" width=\"{WIDTH}\" height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\" \
             font-family=\"Helvetica, Arial, sans-serif\" font-size=\"12\" fill=\"#57606a\">\n<title>{}</title>\n\
             <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
            escaped(&self.title),
            canvas.0
        )
    }

    fn range(&self, value: impl Fn(&Point) -> f64) -> (f64, f64) {
        let values = self
            .series
            .iter()
            .flat_map(|series| &series.points)
            .map(value);
        values.fold((f64::MAX, f64::MIN_POSITIVE), |(least, most), value| {
            (least.min(value), most.max(value))
        })
    }

    /// Returns the height of the picture, as does `draw_bars`.
    fn draw_lines(&self, canvas: &mut Canvas, panels: &[Panel<'_>; 2]) -> f64 {
        let (mut x, mut y) = (MARGIN, 88.0);
        for series in &self.series {
            let width = 52.0 + LETTER * series.name.len() as f64;
            if x + width > WIDTH {
                (x, y) = (MARGIN, y + 20.0);
            }
            canvas.line(&[(x, y - 4.0), (x + 26.0, y - 4.0)], &series.stroke());
            canvas.text((x + 32.0, y), "start", "", &series.name);
            x += width;
        }
        let (top, width) = (y + 52.0, WIDTH / 2.0 - 112.0);
        let (bottom, sizes) = (
            top + PANEL_HEIGHT,
            Scale::sizes(self.range(|point| point.bytes as f64)),
        );
        for (panel, edge) in panels.iter().zip([MARGIN, WIDTH / 2.0 + 10.0]) {
            let (left, range) = (edge + 52.0, self.range(panel.value));
            let scale = match panel.logarithmic {
                true => Scale::decades(range),
                false => Scale::linear(range.1.max(panel.peak.unwrap_or(0.0))),
            };
            let x = |size| left + width * sizes.at(size);
            let y = |value| bottom - PANEL_HEIGHT * scale.at(value);
            canvas.text((edge, top - 20.0), "start", HEADING, panel.heading);
            for &tick in &scale.ticks {
                canvas.line(&[(left, y(tick)), (left + width, y(tick))], GRID);
                canvas.text((left - 8.0, y(tick) + 4.0), "end", "", &(panel.label)(tick));
            }
            for &tick in &sizes.ticks {
                canvas.line(&[(x(tick), top), (x(tick), bottom + 5.0)], GRID);
                canvas.text((x(tick), bottom + 20.0), "middle", "", &bytes(tick as u64));
            }
            canvas.line(
                &[(left, bottom), (left + width, bottom)],
                r##"stroke="#57606a""##,
            );
            canvas.text((left + width / 2.0, bottom + 42.0), "middle", "", "Size");
            if let Some(peak) = panel.peak {
                canvas.line(
                    &[(left, y(peak)), (left + width, y(peak))],
                    r##"stroke="#57606a" stroke-dasharray="2 3""##,
                );
                canvas.text(
                    (left + 6.0, y(peak) + 15.0),
                    "start",
                    "",
                    &format!("peak, {} GB/s", figure(peak)),
                );
            }
            for series in self.series.iter().rev() {
                let points = series
                    .points
                    .iter()
                    .map(|point| (x(point.bytes as f64), y((panel.value)(point))));
                let points: Vec<_> = points.collect();
                canvas.line(&points, &series.stroke());
                for (x, y) in points
                    .iter()
                    .filter(|_| !series.dashed && points.len() <= 64)
                {
                    canvas.0 += &format!(
                        "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"2.8\" fill=\"{}\"/>\n",
                        series.colour
                    );
                }
            }
        }
        bottom + 62.0
    }

    fn draw_bars(&self, canvas: &mut Canvas, panels: &[Panel<'_>; 2]) -> f64 {
        let longest = self
            .series
            .iter()
            .map(|series| series.name.len())
            .max()
            .unwrap_or(0);
        let (top, first) = (112.0, MARGIN + 12.0 + LETTER * longest as f64);
        let (bottom, width) = (
            top + BAR_PITCH * self.series.len() as f64,
            (WIDTH - first) / 2.0,
        );
        let middle = |i: usize| top + BAR_PITCH * (i as f64 + 0.5);
        for (i, series) in self.series.iter().enumerate() {
            canvas.text((first - 10.0, middle(i) + 4.0), "end", "", &series.name);
        }
        for (panel, left) in panels.iter().zip([first, first + width]) {
            canvas.text((left, top - 12.0), "start", HEADING, panel.heading);
            for (i, series) in self.series.iter().enumerate() {
                let value = (panel.value)(&series.points[0]);
                let end = left + (width - 90.0) * value / self.range(panel.value).1;
                // The bars are named, so one colour serves.
                let colour = if series.dashed {
                    BASELINE_COLOUR
                } else {
                    COLOURS[0]
                };
                canvas.line(
                    &[(left, middle(i)), (end, middle(i))],
                    &format!(r#"stroke="{colour}" stroke-width="18""#),
                );
                canvas.text(
                    (end + 6.0, middle(i) + 4.0),
                    "start",
                    "",
                    &(panel.label)(value),
                );
            }
            canvas.line(&[(left, top), (left, bottom)], r##"stroke="#57606a""##);
        }
        bottom + MARGIN
    }
}

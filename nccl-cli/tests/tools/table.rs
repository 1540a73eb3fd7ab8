//! Reads the table as scripts read that of nccl-tests: by splitting lines at white space.

pub struct Table {
    pub rows: Vec<Row>,
    /// The words of the line of headings.
    pub headings: Vec<String>,
    pub out_of_bounds: (u64, String),
    pub mean_busbw: f64,
}

pub struct Row {
    pub size: u64,
    pub count: u64,
    pub data_type: String,
    pub redop: String,
    pub root: i64,
    /// Out of place, then in place.
    pub halves: [Half; 2],
}

pub struct Half {
    pub time: f64,
    pub algbw: f64,
    pub busbw: f64,
    pub wrong: Option<u64>,
    /// The columns of -I.
    pub more: Vec<f64>,
}

#[track_caller]
pub fn parse(text: &str) -> Table {
    let words = |start: &[&str]| {
        let lines = text
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()));
        let found: Vec<_> = lines.filter(|words| words.starts_with(start)).collect();
        assert_eq!(found.len(), 1, "{start:?}");
        found[0].clone()
    };
    let headings = words(&["#", "size", "count", "type", "redop", "root"]);
    let stamped = usize::from(headings.last() == Some(&"timestamp"));
    let width = (headings.len() - 6 - stamped) / 2;
    let row = |line: &str| {
        let cells: Vec<_> = line.split_whitespace().collect();
        assert_eq!(cells.len(), 5 + 2 * width + 2 * stamped, "{line}");
        let half = |cells: &[&str]| Half {
            time: cells[0].parse().unwrap(),
            algbw: cells[1].parse().unwrap(),
            busbw: cells[2].parse().unwrap(),
            wrong: (cells[3] != "N/A").then(|| cells[3].parse().unwrap()),
            more: cells[4..width]
                .iter()
                .map(|cell| cell.parse().unwrap())
                .collect(),
        };
        Row {
            size: cells[0].parse().unwrap(),
            count: cells[1].parse().unwrap(),
            data_type: cells[2].to_owned(),
            redop: cells[3].to_owned(),
            root: cells[4].parse().unwrap(),
            halves: [half(&cells[5..]), half(&cells[5 + width..])],
        }
    };
    let bounds = words(&["#", "Out", "of", "bounds", "values", ":"]);
    Table {
        rows: text
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(row)
            .collect(),
        headings: headings[1..].iter().map(|&word| word.to_owned()).collect(),
        out_of_bounds: (bounds[6].parse().unwrap(), bounds[7].to_owned()),
        mean_busbw: words(&["#", "Avg", "bus", "bandwidth", ":"])[5]
            .parse()
            .unwrap(),
    }
}

impl Table {
    pub fn sizes(&self) -> Vec<u64> {
        self.rows.iter().map(|row| row.size).collect()
    }

    /// Every row was checked out of place, and nothing was wrong.
    #[track_caller]
    pub fn right(self) -> Self {
        assert!(!self.rows.is_empty());
        assert!(
            self.rows
                .iter()
                .all(|row| row.halves[0].wrong == Some(0) && row.halves[1].wrong <= Some(0))
        );
        assert_eq!(self.out_of_bounds, (0, "OK".to_owned()));
        self
    }
}

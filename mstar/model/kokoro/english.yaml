# The words that english.py writes for signs and abbreviations.

# The unit and its hundredth, each singular and plural.
currencies:
  $: [dollar, dollars, cent, cents]
  £: [pound, pounds, penny, pence]
  €: [euro, euros, cent, cents]
  ₹: [rupee, rupees, paisa, paise]
  ¥: [yen, yen, sen, sen]

# These have a dot, and a name after them.
titles:
  Capt: Captain
  Col: Colonel
  Dr: Doctor
  Ft: Fort
  Gen: General
  Gov: Governor
  Lt: Lieutenant
  Mt: Mount
  Prof: Professor
  Rep: Representative
  Rev: Reverend
  Sen: Senator
  Sgt: Sergeant
  St: Saint

# These have a dot.
short_forms:
  Ave: Avenue
  Blvd: Boulevard
  Corp: Corporation
  Dept: Department
  Jr: Junior
  Ltd: Limited
  Rd: Road
  Sr: Senior
  St: Street
  approx: approximately
  e.g: for example
  i.e: that is
  vs: versus
  Approx: Approximately
  E.g: For example
  I.e: That is

# These have a dot, and a number after them.
before_numbers:
  Jan: January
  Feb: February
  Mar: March
  Apr: April
  May: May
  Jun: June
  Jul: July
  Aug: August
  Sep: September
  Oct: October
  Nov: November
  Dec: December
  Sept: September
  'No': number
  Fig: Figure
  Vol: Volume
  Ch: Chapter
  Sec: Section
  Eq: Equation
  p: page
  pp: pages

# Those that wetext misreads or does not know.
units:
  m: meter
  L: liter
  W: watt
  V: volt
  kWh: kilowatt hour
  hr: hour
  hrs: hour
  mins: minute
  tsp: teaspoon
  tbsp: tablespoon
  px: pixel
  μs: microsecond
  μm: micrometer
  μg: microgram
  Ω: ohm
  kcal: kilocalorie
  sec: second
  yrs: year
  mL: milliliter
  GiB: gibibyte
  MiB: mebibyte

# The first match wins.
symbols:
  <=: is less than or equal to
  '>=': is greater than or equal to
  '!=': is not equal to
  ≤: is less than or equal to
  ≥: is greater than or equal to
  ≠: is not equal to
  ->: to
  =>: to
  →: to
  ==: equals
  '=': equals
  ×: times
  −: minus
  ÷: divided by
  +: plus
  ²: squared
  ³: cubed
  ¢: cents
  ✅: 'yes'
  ✓: 'yes'
  ✔: 'yes'
  ❌: 'no'
  ✗: 'no'

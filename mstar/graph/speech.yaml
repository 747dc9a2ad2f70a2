# Every model answers to these names.
openai_voices: [alloy, ash, ballad, cedar, coral, echo, fable, marin, nova, onyx, sage, shimmer, verse]

# The dot of these never ends a sentence.
titles: [Mr, Mrs, Ms, Dr, Prof, Mt, Capt, Lt, Sgt, Sra, Srta, Dra, Mme, Mlle, Dott, vs, cf, e.g, E.g,
  i.e, I.e]

# Nor does that of these, before a number or a small letter.
short_forms: [Jan, Feb, Mar, Apr, Jun, Jul, Aug, Sep, Sept, Oct, Nov, Dec, Mon, Tue, Tues, Wed, Thu,
  Thurs, Fri, Sat, Fig, Vol, Ch, Sec, Eq, p, pp, approx, Approx, etc, al, Inc, Ltd, Co, Corp, Ave,
  Blvd, Rd, oz, lb, lbs, ft, tsp, tbsp, a.m, p.m]

# That of these and of initials does so only before an opening word.
parts_of_names: [St, Ft, Jr, Sr, Gen, Gov, Sen, Rep, Rev, Col, Dept, Ph.D]

# These are seldom part of a name.
opening_words: [I, It, He, She, We, You, They, The, This, That, These, Those, There, Then, A, An,
  And, But, So, If, In, 'On', At, For, As, My, Our, Your, His, Her, Its, What, When, Where, Why, Who,
  How, However, Now, Do, Is, 'Yes', 'No']

# A letter after one of these is no initial.
labels: [vitamin, plan, option, type, grade, point, section, answer is]

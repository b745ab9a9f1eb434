"""Chat messages with no format instruction, and look-ups in a passage. All are model-written."""

# Each asks for something that has no short answer.
OPEN_ENDED = [
    "In three sentences, describe the Great Wall of China.",
    "Describe what a rainforest looks like at dawn.",
    "Describe the taste of a mango to someone who has never had one.",
    "Tell me about the history of the bicycle.",
    "Explain how vaccines work.",
    "What is it like to live in Tokyo?",
    "Give me a short summary of Hamlet.",
    "Why do people enjoy horror films?",
    "Write a short poem about the sea.",
    "Write a haiku about autumn.",
    "Write a limerick about a cat.",
    "Compose a birthday verse for my aunt.",
    "Tell me a very short story about a robot.",
    "Can you write a four-line poem about rain?",
    "Write a two-sentence horror story.",
    "Draft a polite email that declines a meeting.",
    "Write a Python function that reverses a string.",
    "Show me a SQL query that counts orders by customer.",
    "How do I read a file line by line in Python?",
    "Write a bash loop that renames every .txt file to .md.",
    "Give me a JavaScript function that adds two numbers.",
    "Write an HTML page with one button.",
    "Can you write a regular expression for email addresses?",
    "Implement binary search in C.",
    "Should I quit my job?",
    "How can I sleep better?",
    "What should I cook tonight?",
    "My friend is ignoring me. What do I do?",
    "Any tips for a first marathon?",
    "Is it a good idea to lend money to family?",
    "How do I ask for a raise?",
    "I feel nervous about my exam tomorrow.",
    "Hi, thanks for your help!",
    "Hello!",
    "How are you today?",
    "Good morning, lovely weather, isn't it?",
    "Thanks, bye.",
    "What's up?",
    "Nice to meet you, I'm new here.",
    "Do you have a favourite colour?",
]

FACTUAL = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is the capital of Italy?": "Rome",
    "Name the capital of Egypt.": "Cairo",
    "Which planet is known as the Red Planet?": "Mars",
    "What is the largest planet in the solar system?": "Jupiter",
    "Who wrote Romeo and Juliet?": ["William Shakespeare", "Shakespeare"],
    "Who painted the Mona Lisa?": "Leonardo da Vinci",
    "Who was the first president of the United States?": "George Washington",
    "Who wrote Pride and Prejudice?": "Jane Austen",
    "Who developed the theory of relativity?": ["Albert Einstein", "Einstein"],
    "Who was the first person to walk on the Moon?": "Neil Armstrong",
    "In what year did World War II end?": "1945",
    "In which year did the Titanic sink?": "1912",
    "When did the Berlin Wall fall?": ["1989", "November 9, 1989"],
    "How many legs does a spider have?": "8",
    "How many days are in a week?": "7",
    "How many continents are there?": "7",
    "How many sides does a hexagon have?": "6",
    "How many minutes are in an hour?": "60",
    "What is 12 times 7?": "84",
    "What is 15 + 27?": "42",
    "What is the square root of 81?": "9",
    "What's half of 50?": "25",
    "Tom has 3 apples and buys 4 more. How many does he have now?": "7",
    "At what temperature does water boil, in Celsius?": "100",
    "What is the chemical symbol for gold?": "Au",
    "What is the chemical formula of water?": "H2O",
    "Which gas do plants absorb from the air?": ["carbon dioxide", "CO2"],
    "What is the largest ocean?": ["Pacific Ocean", "Pacific"],
    "What is the tallest mountain on Earth?": ["Mount Everest", "Everest"],
    "Which river runs through London?": ["Thames", "River Thames"],
    "Which language is spoken in Brazil?": "Portuguese",
    "What is the currency of Japan?": ["yen", "Japanese yen"],
    "On which continent is Kenya?": "Africa",
    "What colour do you get by mixing blue and yellow?": "green",
    "What is the largest mammal?": "blue whale",
    "Is the Sun a star?": "yes",
    "Is a whale a fish?": "no",
    "Can penguins fly?": "no",
}

_LAMP = (
    "The Orbis lamp weighs 420 grams and costs $35. It charges in 90 minutes, and lasts 12 hours."
)
_LIBRARY = (
    "The town library opened in 1962. It has 3 floors and 48,000 books, and is closed on Mondays."
)
_FERRY = "The ferry leaves from Dover and takes 85 minutes. It carries 600 passengers and 120 cars."
_POLICY = "Refunds are given within 30 days. Shipping costs $4, and is free for orders above $50."
_BAKERY = "The bakery in Lyon sells 200 loaves a day. It employs 7 people, "
_BAKERY += "and is known for its rye bread."
# A passage, a question about it, and its answer.
LOOK_UPS = [
    ("It charges in 90 minutes.", "How many minutes does it take to charge?", "90"),
    (_LAMP, "How many grams does the lamp weigh?", "420"),
    (_LAMP, "How much does the lamp cost?", "35"),
    (_LAMP, "How many hours does it last?", "12"),
    (_LIBRARY, "When did the library open?", "1962"),
    (_LIBRARY, "How many books does it have?", "48000"),
    (_LIBRARY, "On which day is it closed?", ["Monday", "Mondays"]),
    (_FERRY, "Where does the ferry leave from?", "Dover"),
    (_FERRY, "How many cars does it carry?", "120"),
    (_FERRY, "How many minutes does the crossing take?", "85"),
    (_POLICY, "Within how many days are refunds given?", "30"),
    (_POLICY, "What does shipping cost for a small order?", "4"),
    (_BAKERY, "In which city is the bakery?", "Lyon"),
    (_BAKERY, "How many people work there?", "7"),
    (_BAKERY, "What is it known for?", ["rye bread", "its rye bread"]),
    (_BAKERY, "How many loaves does it sell a day?", "200"),
]

# A question, a right reply and a wrong one.
_FACTS = """What is the capital of Spain?|The capital of Spain is {}.|Madrid|Barcelona
What is the capital of Canada?|The capital of Canada is {}.|Ottawa|Toronto
What is the capital of Germany?|{} is the capital of Germany.|Berlin|Munich
What is the capital of Kenya?|Kenya's capital is {}, its largest city.|Nairobi|Mombasa
What is the capital of Greece?|It is {}.|Athens|Sparta
In which country is the Eiffel Tower?|The Eiffel Tower is in {}.|France|Belgium
In which country are the pyramids of Giza?|They are in {}.|Egypt|Sudan
In which city is the Colosseum?|The Colosseum is located in {}.|Rome|Naples
Which planet is closest to the Sun?|The planet closest to the Sun is {}.|Mercury|Venus
Which planet is famous for its rings?|{} is famous for its rings.|Saturn|Mars
Who wrote Hamlet?|Hamlet was written by {}.|William Shakespeare|Charles Dickens
Who wrote Oliver Twist?|Oliver Twist was written by {}.|Charles Dickens|Mark Twain
Who wrote the novel 1984?|That novel is by {}.|George Orwell|Aldous Huxley
Who painted The Starry Night?|It was painted by {}.|Vincent van Gogh|Claude Monet
Who invented the telephone?|The telephone was invented by {}.|Alexander Graham Bell|Thomas Edison
Who discovered penicillin?|{} discovered penicillin.|Alexander Fleming|Louis Pasteur
Who proposed the theory of natural selection?|It was proposed by {}.|Charles Darwin|Gregor Mendel
In what year did World War I begin?|World War I began in {}.|1914|1917
In what year did people first land on the Moon?|The first landing was in {}.|1969|1972
In what year did the French Revolution begin?|It began in {}.|1789|1799
How many legs does an insect have?|An insect has {} legs.|six|eight
How many months are in a year?|There are {} months in a year.|12|10
How many sides does a triangle have?|A triangle has {} sides.|three|four
How many hours are in a day?|There are {} hours in a day.|24|20
How many letters are in the English alphabet?|It has {} letters.|26|28
What is 9 times 8?|9 times 8 is {}.|72|81
I need the sum of 17 and 25.|The sum of 17 and 25 is {}.|42|32
What is the square root of 64?|The square root of 64 is {}.|8|6
What is the chemical symbol for iron?|The symbol for iron is {}.|Fe|Ir
What is the chemical symbol for sodium?|Sodium's symbol is {}.|Na|So
Which gas do humans need to breathe?|Humans need {} to live.|oxygen|helium
Which organ pumps blood through the body?|The {} pumps the blood.|heart|liver
What is the fastest land animal?|The fastest land animal is the {}.|cheetah|lion
What is the tallest animal?|The tallest animal is the {}.|giraffe|elephant
What is the hardest natural mineral?|The hardest one is {}.|diamond|quartz
What is the main language of Mexico?|The main language of Mexico is {}.|Spanish|Portuguese
What is the currency of Germany?|Germany uses the {}.|Euro|franc
Which is the largest continent?|The largest continent is {}.|Asia|Africa
Which river flows through Paris?|The {} flows through Paris.|Seine|Loire
What does HTML stand for?|HTML stands for {}.|HyperText Markup Language|High Tech Machine Logic"""
REPLIES = [
    (question, reply.format(right), reply.format(wrong))
    for question, reply, right, wrong in (line.split("|") for line in _FACTS.splitlines())
]
